//! The names that Python's array libraries have for element types.

use ferrogemm::DType;

use crate::error::{Failure, Result};

/// torch and NumPy agree on these names.
pub const DTYPES: [(DType, &str); 10] = [
    (DType::E4M3, "float8_e4m3fn"),
    (DType::E5M2, "float8_e5m2"),
    (DType::E8M0, "float8_e8m0fnu"),
    (DType::BF16, "bfloat16"),
    (DType::F16, "float16"),
    (DType::F32, "float32"),
    (DType::U8, "uint8"),
    (DType::I32, "int32"),
    (DType::I64, "int64"),
    (DType::E2M1x2, "float4_e2m1fn_x2"),
];

/// New FP4 and INT4 tensors are plain bytes, which every library and release can copy, index and store.
pub fn of_new_tensor(dtype: DType) -> DType {
    if dtype.values_per_element() > 1 { DType::U8 } else { dtype }
}

pub fn name_of(dtype: DType) -> &'static str {
    DTYPES.iter().find(|known| known.0 == dtype).map_or(dtype.name(), |known| known.1)
}

pub fn named(argument: &'static str, text: &str) -> Result<DType> {
    let known = DTYPES.iter().find(|known| known.1 == text);
    known.map(|known| known.0).ok_or_else(|| unknown(argument, text))
}

/// Other quantized types are a missing feature, which lets callers fall back; the rest are mistakes.
#[cold]
pub fn unknown(name: &'static str, found: &str) -> Failure {
    let bare = found.trim_start_matches("torch.");
    if ["int8", "float8_", "float4_"].iter().any(|low| bare.starts_with(low)) {
        return Failure::unsupported(name, format!("type {found}"));
    }
    let known = DTYPES.map(|(_, name)| name).join(", ");
    Failure::wrong_type(name, format!("one of the types {known}"), found)
}
