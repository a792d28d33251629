// The pointwise kernels that others are built on.
#pragma once

#include "tensor.h"

bool activate(Tensor inner, Tensor wide, Tensor scale, Int kind, float limit);
bool activate_backward(Tensor d_wide, Tensor d_scale, Tensor inner, Tensor wide, Tensor scale, Int kind, float limit);
