# Kalunga et al. 2016: occipital EEG while a light flickers at 13, 17 or 21 Hz, or none does.
store: stores/ssvep
source:
  root: ${oc.env:BRAINSCALE_DATA}/ssvep
  recordings: sub-*/eeg/*_eeg.edf
  dataset: ssvep
units:
  channels: eeg
clean: {high_pass: 1}
windows: {length: 5s, at: events}
graph: {neighbours: 6, stored: false}
