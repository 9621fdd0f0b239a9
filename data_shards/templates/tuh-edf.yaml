# Clinical EDF with seizure intervals in a sibling file, laid out as TUH's seizure corpus is.
store: stores/tuh
source:
  root: /data/tusz/edf
  recordings: "{part}/{subject}/{session}/*/*.edf"
  events: "{stem}.csv_bi"       # {stem} is the recording's path without its extension
  allow_failures: 50            # such as recordings shorter than a window
units:
  channels: [Fp1, Fp2, F7, F3, Fz, F4, F8, T7, C3, Cz, C4, T8, P7, P3, Pz, P4, P8, O1, O2]
clean: {reference: average, notch: 60, high_pass: 0.5, resample: 200}
windows: {length: 12s, background: bckg}
graph: {neighbours: 6, stored: false}
