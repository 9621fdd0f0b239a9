# Every voxel of resting runs from fMRIPrep. Each run's brain mask and confounds are found beside it.
store: stores/fmriprep
source:
  root: /data/study/derivatives/fmriprep
  recordings: sub-*/**/*_task-rest*_space-MNI152NLin2009cAsym*_desc-preproc_bold.nii.gz
  participants: ../../participants.tsv
  where: {mean_fd: "< 0.5"}     # mean framewise displacement, in mm
units:
  mask: mni152                  # or atlas: FILE, for parcel means
  # voxel_size: 4               # coarser voxels, in mm
  # systems: yeo7.nii.gz
clean: {confounds: simple}      # nilearn's strategy, or a list of columns
windows: {length: 64, max_per_recording: 8}
