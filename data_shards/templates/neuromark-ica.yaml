# ICA time courses as GIFT saves them: one image of time × components per subject.
store: stores/neuromark
source:
  root: /data/study/neuromark
  recordings: "*_sub{subject}_timecourses_ica_s{session}_.nii"
  participants: participants.tsv
  id_column: gift_index         # add this column: GIFT numbers subjects by their place in its input list
  repetition_time: 2.0
  # For .mat files, name the matrix too:
  # variable: tc
units:
  table: components.tsv         # one row per component, in order: name and system, and x, y, z if you have them
clean: {high_pass: 0.01, low_pass: 0.15, standardize: recording}   # keeps the components' relative amplitudes
graph: {neighbours: 10, stored: false}
