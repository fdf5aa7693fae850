# What `recipe=NAME` sets, after the files of the model, the data and the method. A case holds for the data sets and
# methods that it lists, or for all. Cases with methods come last, and `tuned=null` leaves them out.

# The default: one of the recipes below, by the data set.
auto:
  paper: [mini-imagenet, tiered-imagenet, cifar-fs, folder, omniglot]
  short: [glyphs, arrays]

# recipe=paper's settings for the methods with a penalty, but for at most 4,000 tasks of the test's way. The other
# methods take the rates in their data set's file. All values are ours, from validation classes.
short:
  - data: &images [mini-imagenet, tiered-imagenet, cifar-fs, folder, omniglot, glyphs]
    method: &penalised [train-train, train-val, train-train-implicit, cross-val]
    set: &matched
      # Without a fixed feature length λ has no meaning, and full-batch train-train gets worse as it trains.
      # train-val is the more fragile: at 20 ways a length of 100 left it far from a minimum, and 4 to 7 points worse.
      # Long features under a large λ let the head move and hold the backbone back, so that a few steps converge.
      model: {feature_length: 300.0}
      lam: 500.0
      inner: {lr: auto, steps: auto}
      cg: {steps: auto, damping: 0.0}
      eval: {inner_steps: auto}
      data: {augment: auto}  # true, unless model.adapt=[] freezes the model
      outer: &muon {optimizer: muon, lr: 0.006, weight_decay: 0.05}
  - data: [folder]
    method: *penalised
    set: {steps: up-to-1000}
  # They learn the starter set in fewer steps than the others, and each step costs more.
  - data: [glyphs]
    method: *penalised
    set: {steps: 200, eval: {every: 100}}
  # Steps of the head alone are cheap, so it takes more and smaller ones. Tuned on miniImageNet.
  - data: [mini-imagenet, tiered-imagenet, folder]
    method: [anil]
    set:
      inner: {steps: 10, lr: 0.02}
      eval: {inner_steps: 10}
  # Both papers take one wide task a step. The rates are ours. A folder keeps the small task, which any can give.
  - data: [omniglot]
    method: [protonet, r2d2]
    set: {train_way: 60, train_queries: 5, meta_batch: 1}
  - data: [mini-imagenet, tiered-imagenet, cifar-fs]
    method: [protonet, r2d2]
    set: {train_way: 20, train_queries: 15, meta_batch: 1}
  # Its one step starts from a zero head, and so must be longer than each of several.
  - &omniglot_meta_sgd
    data: [omniglot]
    method: [meta-sgd]
    set: {train_queries: 5, inner: {lr: 0.4}}
  # An epoch has only 20 images of each class, so it takes more steps, a cosine head, and no rotated classes.
  - &omniglot_baseline
    data: [omniglot]
    method: [baseline]
    set:
      data: {rotations: false}
      pretrain: {lr: 0.02, batch: 32, cosine_scale: 16.0, augment: null}
  # Vectors, also those of an encoder. Every recipe has these cases.
  - &vectors
    data: [arrays]
    set:
      steps: 300
      meta_batch: 8
      train_queries: 5
      split_ratio: shot
      outer: {lr: 0.0003, learn_head: false}
      model: {feature_length: 10.0}
      inner: {steps: 3, lr: 0.3}
      eval: {every: 50, val_episodes: 300, test_queries: 15, val_batches: 15}
      checkpoint_every: 1000
      log_every: 25
  - &exact_head
    data: [arrays]
    method: [train-train, train-val, train-train-implicit, cross-val, baseline]
    set:
      model: {feature_length: 1.0}
      inner: {optimizer: ridge}
      lam: 0.03
  # The vectors as they are.
  - &no_training
    data: [arrays]
    method: [baseline]
    set: {steps: 0, pretrain: {epochs: 0}}
  # Their own scales suit these lengths.
  - &solved_heads
    data: [arrays]
    method: [protonet, r2d2]
    set: {model: {feature_length: 3.0}}

# Bai et al.'s network and protocol, from scratch. Theirs: Conv-4 with 32 filters, shot + 1 images of each class, the
# even split, a higher training way, full-batch inner steps on all weights, and transductive batch norm. They give no
# other value, so all that is set here is ours, from equally many trials of each method on CIFAR-FS's validation classes
# (results/tuning/paper). λ = 250 scored the same for train-val, with twice the stationarity. One shot needed no others.
paper:
  - data: *images
    set:
      data: {augment: auto}  # true, unless model.adapt=[] freezes the model
      train_way: 20
      steps: 4000
      outer: *muon
      eval: {every: 1000, val_episodes: 600}
  # A folder may have few classes and images, so it trains at the test's way, and for as long as suits its size.
  - data: [folder]
    set: {train_way: null, steps: up-to-4000, eval: {val_episodes: 200}}
  - data: *images
    method: *penalised
    set: *matched
  # These methods gain from the same features and rate (results/tuning/no-penalty), and meta-sgd loses by them. The
  # limit is the data set's own rate, which short or free features then get.
  - data: *images
    method: &descending [maml, fomaml, anil, reptile]
    set: {model: {feature_length: 300.0}, inner: {lr: up-to-0.1}, eval: {inner_way: auto}}
  - data: [mini-imagenet, tiered-imagenet, folder]
    method: *descending
    set: {inner: {lr: up-to-0.04}}
  - data: *images
    method: [baseline]
    set: {steps: 0}
  - *omniglot_meta_sgd
  - *omniglot_baseline
  - *vectors
  - *exact_head
  - *no_training
  - *solved_heads

# The best accuracy for the time: pre-training, then a few gentle episodes, which are kept only if validation gains.
# Tuned on CIFAR-FS's validation classes: shifts beat crops, 52 epochs were no better than 30, and episodes at a higher
# rate lost 3 points or more.
fast:
  - data: *images
    set:
      model: {filters: 64, feature_length: 1.0}
      # 30 epochs of miniImageNet or CIFAR-FS. Smaller data gets more epochs, and fewer images.
      pretrain: {epochs: 100, most_images: 1152000, batch: 128, optimizer: muon, cosine_scale: 10.0}
      steps: 100
      outer: {lr: 0.0003}
  # The prior adds 3 to 5 points to inductive validation at 1 shot on photographs, and nothing on Omniglot. More than 10
  # images cost the transductive score about what they give the inductive one. tieredImageNet and folders are unmeasured.
  - data: [mini-imagenet, tiered-imagenet, cifar-fs, folder]
    set:
      model: {prior_images: 10}
  # Their last maps are 5×5, and miniImageNet gains up to 3 points at 1 shot. CIFAR-FS's are 2×2, and gain little or none.
  - data: [mini-imagenet, tiered-imagenet, folder]
    set:
      model: {feature_blur: true}
  - data: *images
    method: [train-train, train-train-implicit, train-val, cross-val, baseline]
    set:
      inner: {optimizer: ridge}
      lam: 0.1
  - data: *images
    method: [baseline]
    set: {steps: 0}
  - *vectors
  - *exact_head
  - *no_training
  - *solved_heads
