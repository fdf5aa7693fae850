# @package _global_
# A linear map of vectors, which starts as the identity.
model:
  name: projection
