// Intel's AMX, beside the vector code of avx512_vnni.
#include "units/amx_attention.h"
#include "units/amx_linear.h"

namespace headstart::amx {

extern constinit const MatrixUnit kUnit = {
    .name = "amx",
    .needs_trial = false,
    .tile_rows = kRows,
    .multiply = {multiply_int8},
    .attend = attend_int8,
};

}  // namespace headstart::amx
