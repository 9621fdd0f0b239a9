# One EEG channel through whole operations. Each 30 s has the monitor's index of depth, `bis`, at its end.
store: stores/anaesthesia
source:
  root: ${oc.env:BRAINSCALE_DATA}/anaesthesia
  recordings: sub-*/eeg/*_eeg.edf
  dataset: anaesthesia
units:
  channels: eeg
windows: {length: 30s, at: events}
