#include "planner/calibration.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/manifest.h"
#include "device/gpu_models.h"
#include "io/json.h"

namespace meshtrain::planner {
namespace {

/// The range leaves out what no machine has, and with it all that would overflow an estimate.
bool is_plausible(const Calibration::Run& run) {
  const double speed = run.job_wps / run.estimated_job_wps;
  return run.job_wps > 0 && speed > 1e-9 && speed < 1e9;
}

Calibration calibration_in(const io::Json& measured) {
  Calibration read{.device = measured.at("device"),
                   .dtype = measured.at("dtype"),
                   .gemm_flops = measured.at("gemm_flops_per_second"),
                   .link_bytes = measured.value("link_bytes_per_second", 0.0),
                   .network_bytes = measured.value("network_bytes_per_second", 0.0),
                   .memory_bytes = measured.value("memory_bytes_per_second", 0.0),
                   .parameters = measured.value("parameters", int64_t{0})};
  for (const io::Json& run : measured.value("runs", io::Json::array())) {
    const std::string layout = run.at("layout");
    read.runs.push_back(
        {.layout = layout == job::Layout().describe() ? job::Layout() : job::Layout::parse(layout),
         .job_wps = run.at("job_wps"),
         .estimated_job_wps = run.at("estimated_job_wps")});
  }
  return read;
}

/// Returns the geometric mean of the measured speeds over the estimated ones.
double mean_speed(const std::vector<Calibration::Run>& runs) {
  double sum = 0;
  for (const Calibration::Run& run : runs) sum += std::log(run.job_wps / run.estimated_job_wps);
  return std::exp(sum / static_cast<double>(runs.size()));
}

}  // namespace

Calibration Calibration::read(const io::Path& file) {
  const std::string text = io::read_text(file, int64_t{16} << 20, "the output of check or compare");
  const io::Json report = io::parse_json_or_null(text);
  try {
    Calibration read = calibration_in(report.at("measured"));
    if (read.gemm_flops > 0 &&
        std::min({read.link_bytes, read.network_bytes, read.memory_bytes}) >= 0 &&
        std::ranges::all_of(read.runs, is_plausible))
      return read;
  } catch (const InputError& error) {
    throw InputError(file.string(), ": ", error.what());
  } catch (const io::Json::exception&) {  // NOLINT(bugprone-empty-catch): refused below
  }
  throw InputError(file.string(),
                   " has no measured rates. Write it with `meshtrain check --json` or `meshtrain "
                   "compare CONFIG --search --json`, on the machines of the run");
}

Calibration Calibration::of_runs(const Machine& machine, const std::vector<TimedLayout>& timed) {
  Calibration result{.device = machine.is_gpu ? machine.name : "cpu",
                     .dtype = checkpoint::dtype_name(machine.dtype),
                     .gemm_flops = machine.product_flops,
                     .link_bytes = machine.link_rate,
                     .network_bytes = machine.network_rate,
                     .memory_bytes = machine.memory_rate};
  for (const auto [estimate, job_wps] : timed) {
    const job::MeshSpec& mesh = estimate->spec.mesh;
    const auto tokens = static_cast<double>(mesh.batch.global * mesh.batch.seq_len);
    const Run run{.layout = mesh.layout,
                  .job_wps = job_wps,
                  .estimated_job_wps = tokens / estimate->step_seconds_on(machine)};
    if (is_plausible(run)) result.runs.push_back(run);
    result.parameters = estimate->counts.parameters;
  }
  return result;
}

std::string Calibration::to_json() const {
  io::Json json{{"device", device},
                {"dtype", dtype},
                {"gemm_flops_per_second", gemm_flops},
                {"link_bytes_per_second", link_bytes},
                {"network_bytes_per_second", network_bytes}};
  if (runs.empty()) return json.dump();
  json.update({{"memory_bytes_per_second", memory_bytes}, {"parameters", parameters}});
  for (const Run& run : runs) {
    json["runs"].push_back({{"layout", run.layout.describe()},
                            {"job_wps", run.job_wps},
                            {"estimated_job_wps", run.estimated_job_wps}});
  }
  return json.dump();
}

void Calibration::apply_to(Machine& machine, int64_t planned_parameters) const {
  const auto model = device::find_gpu_model(device);
  if (machine.is_gpu ? !model || model->words_in_name != machine.name : device != "cpu") {
    throw InputError("--calibrate has the rates of ", device == "cpu" ? "a CPU" : device,
                     ", but the plan is for ", machine.name, ". Drop --device, or check that one");
  }
  if (const std::string planned = checkpoint::dtype_name(machine.dtype); planned != dtype) {
    throw InputError("--calibrate has the rates of ", dtype, ", but the run would compute in ",
                     planned, ". Measure with the same --training.mixed_precision_param");
  }
  machine.attention_flops *= gemm_flops / machine.product_flops;
  machine.product_flops = gemm_flops;
  machine.is_calibrated = true;
  if (link_bytes > 0) machine.link_rate = link_bytes;
  if (network_bytes > 0) machine.network_rate = network_bytes;
  if (memory_bytes > 0) machine.memory_rate = memory_bytes;
  if (runs.empty()) return;
  machine.speed = mean_speed(runs);
  if (planned_parameters != parameters) return;
  std::map<job::Layout, std::vector<Run>> by_layout;
  for (const Run& run : runs) by_layout[run.layout].push_back(run);
  for (const auto& [layout, own] : by_layout) machine.speed_by_layout[layout] = mean_speed(own);
}

}  // namespace meshtrain::planner
