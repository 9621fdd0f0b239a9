# Haxby et al. 2001, subject 1: twelve runs of blocks of eight object categories.
store: stores/haxby
source:
  root: ${oc.env:BRAINSCALE_DATA}/haxby
  recordings: sub-*/func/*_bold.nii.gz
  dataset: haxby
units:
  mask: derivatives/mask.nii.gz
clean: {detrend: true, standardize: true}
windows: {length: 9, at: events}
graph: {neighbours: 30, stored: false}
