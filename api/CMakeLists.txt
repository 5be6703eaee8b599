offsim_folder(USES offsim::profiler offsim::replay offsim::notebooks_export offsim::compare)
