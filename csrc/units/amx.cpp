// Intel's AMX, beside the vector code of avx512_vnni.
#include "units/amx_attention.h"
#include "units/amx_linear.h"
#include "units/amx_spans.h"

namespace headstart::amx {

extern constinit const MatrixUnit kUnit = {
    .name = "amx",
    .needs_trial = false,
    .tile_rows = kRows,
    // For kInt8, kInt8Spans, kInt4 and kInt4Even.
    .multiply = {multiply_int8, nullptr, nullptr, nullptr, multiply_int8_spans,
                 multiply_expanded<kRotated>, nullptr, nullptr, nullptr, multiply_expanded<kEven>},
    .attend = attend_int8,
};

}  // namespace headstart::amx
