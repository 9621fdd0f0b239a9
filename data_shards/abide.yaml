# ABIDE I: resting fMRI as 200 parcel time series per person. Each whole recording is one sample.
store: stores/abide
source:
  root: ${oc.env:BRAINSCALE_DATA}/abide
  recordings: timeseries/sub-*.npy
  repetition_time: repetition_time
  dataset: abide
units:
  table: units.tsv
# One scale for the whole recording keeps the parcels' relative amplitudes, which say much about a person.
clean: {detrend: true, standardize: recording}
graph: {neighbours: 30, stored: false}
