#pragma once

#include "optim/optimizer.h"

namespace meshtrain::optim {

/// Returns whether Muon updates a parameter: a matrix or a stack of matrices under "layers.", and
/// not a router's, a bias or the gate of the shared experts.
bool takes_muon(const nn::Parameter& parameter);

/// Muon (Jordan et al. 2024) as in `torch.optim.Muon`, with AdamW for the other parameters. It
/// orthogonalises whole matrices, whatever the mesh. Its state is momentum_buffer.
Algorithm muon();

}  // namespace meshtrain::optim
