# The data of jobs/whole-brain.yaml: a BIDS data set of your own, with fMRIPrep's output in it.
store: ${oc.env:BRAINSCALE_DATA}/stores/whole-brain
source:
  root: ${oc.env:BRAINSCALE_DATA}/study/derivatives/fmriprep
  recordings: sub-*/**/*_task-rest*_space-MNI152NLin2009cAsym*_desc-preproc_bold.nii.gz
  participants: ../../participants.tsv
units: {mask: mni152}
clean: {confounds: simple}
windows: {length: 64, max_per_recording: 8}
graph: {neighbours: 30, stored: false}
