# Schalk et al. 2004: EEG while the left (T1) or right (T2) fist moves or is imagined to, and at rest (T0).
store: stores/eeg-motor
source:
  root: ${oc.env:BRAINSCALE_DATA}/eeg-motor
  recordings: "*/{subject}R{run}.edf"
  events: annotations
  dataset: eeg-motor
units:
  channels: eeg
clean: {high_pass: 0.3, reference: average}
windows: {length: 4s, at: events}
graph: {neighbours: 6, stored: false}
