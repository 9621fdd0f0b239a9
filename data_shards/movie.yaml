# QTAB (Strike et al. 2023): 268 parcels of twins who watch one film, which is cut into 60 segments.
store: stores/movie
source:
  root: ${oc.env:BRAINSCALE_DATA}/movie
  recordings: timeseries/sub-*.npy
  repetition_time: 2.4
  events: events.tsv
  dataset: movie
units:
  table: units.tsv
windows: {length: 2, at: events}
graph: {neighbours: 6, stored: false}
