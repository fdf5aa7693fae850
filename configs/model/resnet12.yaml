# @package _global_
# ResNet-12 with 64, 160, 320 and 640 filters. model.args.widths=[64,128,256,512] is the narrower one.
model:
  name: resnet12
