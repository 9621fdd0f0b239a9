# The grayordinates of HCP's resting runs.
store: stores/hcp
source:
  root: /data/HCP_1200
  recordings: "{subject}/MNINonLinear/Results/rfMRI_{session}_{direction}/*_Atlas_MSMAll_hp2000_clean.dtseries.nii"
  participants: unrestricted.csv
  id_column: Subject
# Without `units`, each grayordinate is a unit, and vertices have no positions.
# units:
#   surfaces: [S1200.L.midthickness_MSMAll.32k_fs_LR.surf.gii, S1200.R.midthickness_MSMAll.32k_fs_LR.surf.gii]
#   atlas: Schaefer2018_400Parcels_7Networks_order.dlabel.nii
windows: {length: 200}
# HCP has twins. Add the table with Family_ID to `participants`, and use `split: {group: Family_ID}` in the job.
