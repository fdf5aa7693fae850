# @package _global_
# Any of timm's models: give model.args.model_name. A name with a tag, as resnet18.a1_in1k, downloads those weights.
model:
  name: timm
