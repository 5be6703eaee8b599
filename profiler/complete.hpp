#pragma once

#include "offsim/core/timeline.hpp"

// What follows from a timeline's records.
namespace offsim::recorded {

// With its records in order, and its syncs, layers and notes. A simulated or replayed timeline needs this
// before it is analysed or written as a run file.
Timeline completed(Timeline run);

// Puts the timed tables in order of start, counted from the first record. Do it before layers are given.
void sort_and_start_at_zero(Timeline& run);

// Gives each call the innermost nested range that was open on its thread, and each kernel, copy and
// fill the layer of its call. Libraries mark their own functions in named domains, so such a range
// counts only where none of the default domain is open. An operator is never a layer.
void attribute_to_layers(Timeline& run);

// Adds to the run's notes what it lacks and what is odd in it.
void add_notes_on_gaps(Timeline& run);

// A simulated or replayed timeline has its host waits as ranges. This gives each the call and the sync that
// a recorded wait has, so that it is not taken for host work.
void add_syncs_of_exported_waits(Timeline& run);

}  // namespace offsim::recorded
