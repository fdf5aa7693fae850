# @package _global_
# At the other arms' rate its inner loop overshoots, and accuracy falls as training goes on.
inner:
  lr: 0.03
