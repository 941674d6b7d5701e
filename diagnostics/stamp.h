#pragma once

#include <string>
#include <string_view>

// When and where something happened, for the files that outlive a run.
namespace meshtrain {

std::string host_name();
/// Spells seconds since 1970 as in "2027-01-05T04:38:03.250Z".
std::string utc_time(double seconds);
/// Returns a whole line of a log file: the time, the host, the text and a line break.
std::string stamped_line(std::string_view text);

}  // namespace meshtrain
