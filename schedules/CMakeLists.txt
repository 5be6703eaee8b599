offsim_folder(USES offsim::workloads)
