# What `recipe=NAME` sets, after the files of the model, the data and the method. A case holds for the data sets and
# methods that it lists, or for all. Cases with methods come last, and `tuned=null` leaves them out.

# The default: each data set's own short budget, and these changes to it. All are ours, from validation classes.
short:
  # On photographs train-train learns faster when each inner step sees new images.
  - data: [mini-imagenet, tiered-imagenet, cifar-fs, folder]
    method: [train-train]
    set:
      inner: {batch: one-pass}
  # Steps of the head alone are cheap, so it takes more and smaller ones. Tuned on miniImageNet.
  - data: [mini-imagenet, tiered-imagenet, folder]
    method: [anil]
    set:
      inner: {steps: 10, lr: 0.02}
      eval: {inner_steps: 10}
  # At the other arms' rate its inner loop overshoots, and accuracy falls as training goes on.
  - data: [omniglot]
    method: [train-train-implicit]
    set:
      inner: {lr: 0.03}
