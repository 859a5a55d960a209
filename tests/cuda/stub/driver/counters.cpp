// Counts what the program asks of the GPU. counters.py reads the counts.
#include <map>

#include "stub.h"

namespace {

struct Counters {
    std::map<std::string, long> counts;
    std::string report;
    void (*on_host_wait)(const char* call) = nullptr;
};

}  // namespace

void stub::count(const std::string& what, long amount) {
    auto guard = lock();
    global<Counters>().counts[what] += amount;
}

void stub::count_launch(const std::string& kernel) {
    count("launches");
    count("kernel " + kernel);
}

// The callback takes Python's lock, so the caller must not hold the stub's.
void stub::count_host_wait(const char* call) {
    count("host waits");
    if (auto callback = global<Counters>().on_host_wait) callback(call);
}

// Returns a line of "name<TAB>count" for each counter, and sets them all back to zero.
EXPORT const char* stub_take_counts() {
    auto guard = stub::lock();
    Counters& counters = stub::global<Counters>();
    counters.report.clear();
    for (const auto& [name, count] : counters.counts) counters.report += name + "\t" + std::to_string(count) + "\n";
    counters.counts.clear();
    return counters.report.c_str();
}

EXPORT void stub_on_host_wait(void (*callback)(const char* call)) {
    stub::global<Counters>().on_host_wait = callback;
}
