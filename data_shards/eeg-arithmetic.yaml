# Zyma et al. 2019: EEG at rest and during mental arithmetic, in 4 s windows.
store: stores/eeg-arithmetic
source:
  root: ${oc.env:BRAINSCALE_DATA}/eeg-arithmetic
  recordings: sub-*/eeg/*_eeg.edf
  dataset: eeg-arithmetic
units:
  channels: eeg
clean: {high_pass: 1, low_pass: 45}
windows: {length: 4s}
graph: {neighbours: 6, stored: false}
