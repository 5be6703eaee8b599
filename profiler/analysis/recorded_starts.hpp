#pragma once

#include "offsim/profiler/analysis/dependencies.hpp"

// The only places where single operations' recorded starts shape the dependencies.
namespace offsim::recorded {

// Work without a call keeps its recorded start, or its place directly behind the work before it.
void fix_work_without_calls(const Activity& activity, Dependencies& dependencies);

// A trace may begin while a device is still busy with work that it does not show. The first work of that
// device's streams is then held until the device's first recorded start.
void fix_work_behind_backlog(const Activity& activity, Dependencies& dependencies);

// Copies of one direction take turns on their link, whichever streams they are in, and not always in order of
// issue. Unless a GPU's large copies overlap, each keeps its recorded turn, and so does a small one that
// waited.
void order_copies_on_links(const Activity& activity, Dependencies& dependencies);

// Work that started late, just as work in another stream ended, is taken to have waited for that.
void infer_stream_waits(const Activity& activity, Dependencies& dependencies);

}  // namespace offsim::recorded
