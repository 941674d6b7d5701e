#include "parallel/comm/group.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include "diagnostics/error.h"
#include "diagnostics/stopwatch.h"

namespace meshtrain::parallel {
namespace {

// Gloo does not refuse a tensor that is not contiguous: it gives a wrong result.
at::Tensor flat(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "only contiguous tensors can be communicated");
  return tensor.view({tensor.numel()});
}

at::Tensor by_rank(const at::Tensor& all, const at::Tensor& own, int ranks) {
  TORCH_CHECK(all.dtype() == own.dtype(), "both ends of a collective must have one dtype");
  return flat(all).view({ranks, own.numel()});
}

int64_t bytes_of(const at::Tensor& tensor) { return static_cast<int64_t>(tensor.nbytes()); }

Wait finished() {
  return [] {};
}

/// After a failure the rank still counts as waiting, since that is what the others need to know.
void call_transport(const Operation& operation, const std::string& group, const Activity& activity,
                    const std::function<void()>& call) {
  try {
    activity.begin_wait(operation);
    call();
    activity.end_wait();
  } catch (const std::runtime_error& error) {
    const std::string cause = error.what();
    const bool timed_out = cause.find("Timed out") != std::string::npos;
    throw PeerError("the ", operation.name, " of the group '", group, "' failed: ",
                    timed_out ? "another rank did not answer within comm.train_timeout_seconds"
                              : cause.substr(0, cause.find('\n')));
  }
}

}  // namespace

Group::Group(const std::string& name, int rank, int size, std::unique_ptr<Transport> transport,
             Trace trace, Activity activity, const device::Streams& streams)
    : state_(std::make_shared<State>(State{.name = name,
                                           .rank = rank,
                                           .size = size,
                                           .transport = std::move(transport),
                                           .trace = std::move(trace),
                                           .activity = std::move(activity),
                                           .stream = device::SideStream(streams, name)})) {}

Operation Group::next_collective(const char* name, const at::Tensor& own) const {
  return {.name = name, .number = ++state_->collectives, .bytes = bytes_of(own)};
}

Wait Group::start(const Operation& operation, device::Accesses accesses,
                  const std::function<Wait(Transport&)>& begin) const {
  Trace::Span in_flight =
      state_->trace.span(Trace::Kind::kTransfer, "collective", state_->name, ": ", operation.name);
  Wait wait;
  device::SideStream::Pending pending = state_->stream.start(std::move(accesses), [&] {
    call_transport(operation, state_->name, state_->activity,
                   [&] { wait = begin(*state_->transport); });
  });
  return [state = state_, operation, in_flight, pending = std::move(pending),
          wait = std::move(wait)]() mutable {
    const auto span = state->trace.span(Trace::Kind::kWork, "wait", "wait for ", state->name);
    const Stopwatch waiting;
    state->stream.join(std::move(pending),
                       [&] { call_transport(operation, state->name, state->activity, wait); });
    in_flight.reset();
    state->traffic.seconds_waited += waiting.seconds();
  };
}

Wait Group::all_gather(const at::Tensor& all, const at::Tensor& own) const {
  const at::Tensor rows = by_rank(all, own, size());
  if (size() == 1 || own.numel() == 0) return [rows, own] { rows[0].copy_(flat(own)); };
  ++state_->traffic.all_gathers;
  state_->traffic.bytes_sent += Traffic::of_gather_or_scatter(bytes_of(own), size());
  return start(next_collective("all-gather", own), {.reads = {own}, .writes = {all}},
               [&](Transport& via) { return via.all_gather(rows, flat(own)); });
}

Wait Group::reduce_scatter(const at::Tensor& own, const at::Tensor& all) const {
  const at::Tensor rows = by_rank(all, own, size());
  if (size() == 1 || own.numel() == 0) return [rows, own] { flat(own).copy_(rows[0]); };
  ++state_->traffic.reduce_scatters;
  state_->traffic.bytes_sent += Traffic::of_gather_or_scatter(bytes_of(own), size());
  return start(next_collective("reduce-scatter", own), {.reads = {all}, .writes = {own}},
               [&](Transport& via) { return via.reduce_scatter(flat(own), rows); });
}

Wait Group::all_reduce(const at::Tensor& values) const {
  if (size() == 1 || values.numel() == 0) return finished();
  ++state_->traffic.all_reduces;
  state_->traffic.bytes_sent += Traffic::of_all_reduce(bytes_of(values), size());
  return start(next_collective("all-reduce", values), {.writes = {values}},
               [&](Transport& via) { return via.all_reduce(flat(values)); });
}

Wait Group::exchange(const std::vector<Message>& sends,
                     const std::vector<Message>& receives) const {
  const auto flattened = [&](const std::vector<Message>& messages) {
    std::vector<Message> result;
    for (const auto& [tensor, peer] : messages) {
      TORCH_CHECK(peer >= 0 && peer < size() && peer != rank(), "no such peer: ", peer);
      if (tensor.numel() > 0) result.push_back({.tensor = flat(tensor), .peer = peer});
    }
    return result;
  };
  const std::vector<Message> outgoing = flattened(sends);
  const std::vector<Message> incoming = flattened(receives);
  if (outgoing.empty() && incoming.empty()) return finished();
  device::Accesses accesses;
  for (const Message& message : outgoing) {
    state_->traffic.bytes_sent += bytes_of(accesses.reads.emplace_back(message.tensor));
  }
  for (const Message& message : incoming) accesses.writes.push_back(message.tensor);
  return start({.name = "transfer"}, std::move(accesses),
               [&](Transport& via) { return via.exchange(outgoing, incoming); });
}

at::Tensor Group::stack(const at::Tensor& own) const {
  std::vector<int64_t> shape = own.sizes().vec();
  shape.insert(shape.begin(), size());
  at::Tensor all = own.new_empty(shape);
  all_gather(all, own.contiguous())();
  return all;
}

void Group::barrier() const { all_gather(at::zeros({size()}), at::zeros({1}))(); }

std::vector<std::string> Group::share(const std::string& own) const {
  const at::Tensor lengths = stack(at::scalar_tensor(std::ssize(own), at::kLong));
  const at::Tensor padded = at::zeros({lengths.max().item<int64_t>()}, at::kByte);
  own.copy(static_cast<char*>(padded.data_ptr()), own.size());
  const at::Tensor all = stack(padded);
  std::vector<std::string> texts(size());
  for (int i = 0; i < size() && all.numel() > 0; ++i) {
    texts[i].assign(static_cast<const char*>(all[i].data_ptr()), lengths[i].item<int64_t>());
  }
  return texts;
}

}  // namespace meshtrain::parallel
