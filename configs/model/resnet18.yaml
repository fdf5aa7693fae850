# @package _global_
# torchvision's ResNet-18, frozen but for its last block and its head. It starts from random weights, since nothing
# is downloaded unasked. model.args.weights=IMAGENET1K_V1 fetches trained ones, which have seen the test classes of
# miniImageNet and tieredImageNet.
model:
  name: resnet18
  _target_: torchvision.models.resnet18
  args:
    weights: null
  head: fc
  adapt: [layer4.1]
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
