# Later entries win, and the command line wins over all. `schema` is the defaults in metasplit/config/settings.py.
defaults:
  - schema
  - model: conv4
  - data: glyphs
  - encoder: none
  - method: train-train
  - recipe: auto  # see recipes.yaml
  - optional cases: ${recipe}_${encoder}  # what it sets for this data set and this method
  - experiment: null
  - column: null
  - arm: null
  - _self_
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  job:
    name: metasplit
  run:
    dir: .
  sweep:
    dir: ${outside:${out},${data.root}}/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
