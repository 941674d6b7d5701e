#include <iostream>

#include "apps/train/commands.h"
#include "job/format.h"
#include "job/resolve.h"
#include "planner/calibration.h"
#include "planner/printer.h"
#include "planner/search.h"

namespace meshtrain::app {
namespace {

using planner::Machine;

Machine machine_for(const PlanOptions& options, const job::StepSpec& step, int world_size) {
  const job::ComputeKeys& compute = step.compute;
  if (options.calibration.empty())
    return Machine::named(options.device, compute, world_size, options.gpus_per_machine);
  const auto measured = planner::Calibration::read(options.calibration);
  Machine machine = Machine::named(options.device == "auto" ? measured.device : options.device,
                                   compute, world_size, options.gpus_per_machine);
  measured.apply_to(machine, step.model.build()->parameter_count());
  return machine;
}

}  // namespace

int run_plan(const PlanOptions& options) {
  const Log log = Log::console(true);
  job::Config config = job::load_config(options.config, options.overrides, log, options.registry);
  job::StepSpec step = job::resolve_step(config, job::resolve_model_without_data(config), log);
  if (!step.model.has_experts)
    config.mesh.expert_parallel_degree = config.mesh.expert_tensor_parallel_degree = 1;
  const int world_size = options.world_size.value_or(job::fewest_ranks(config.mesh));
  const Machine machine = machine_for(options, step, world_size);
  step.compute.device = machine.device();
  // This names the cause, where a search would only find that no layout suits.
  job::check_bitwise(step);

  const job::BatchSizes batch = job::batch_sizes_at_start(config, world_size);
  const planner::Printer printer{.machine = machine,
                                 .steps = config.run.steps,
                                 .flags_for = std::bind_front(job::flags_for, config)};
  if (!options.search) {
    const job::MeshKeys mesh = job::mesh_at_start(config, step.model, log);
    const auto estimate = planner::Estimate::of(step.on_mesh(mesh, batch, world_size), machine);
    std::cout << (options.json ? printer.json(estimate) : printer.text(estimate));
    return 0;
  }
  const auto ranking =
      options.any_batch
          ? planner::search_at_any_batch(step, config.mesh, batch, world_size, machine)
          : planner::search_layouts(step, config.mesh, batch, world_size, machine);
  if (ranking.empty()) {
    throw InputError("no layout of ", world_size, " ranks suits these sizes and fits in the ",
                     fixed(machine.memory_bytes / 0x1p30, 1), " GiB of each. Change --world-size",
                     options.any_batch ? ""
                                       : concat(", let the global batch of ", batch.global,
                                                " vary with --any-batch"),
                     ", or lower training.seq_len");
  }
  std::cout << (options.json ? printer.json(ranking) : printer.text(ranking));
  return 0;
}

}  // namespace meshtrain::app
