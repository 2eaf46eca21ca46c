//! How a kernel is told about scales of any format. `common/scale_view.cuh` reads them.

use super::strided::Strided;
use crate::DType;
use crate::format::{PER_WORD, Scales};
use crate::jit::kernel_struct;

kernel_struct! {
    pub(crate) struct ScaleView {
        /// Its columns are single scales.
        entries: Strided,
        /// From a scale to the fourth after it along K. Packed scales have gaps between their words.
        four_bytes: u64,
        /// At address zero if there is none.
        of_tensor: Strided,
        /// A byte for each scale, in the formats that have them.
        zero_points: Strided,
        /// The base-2 logarithms of a block's sides.
        row_shift: u32,
        k_shift: u32,
    }
}

impl From<Scales> for ScaleView {
    fn from(scales: Scales) -> Self {
        let stored = Strided::from(scales.entries);
        let (col_bytes, four_bytes) = match scales.entries.dtype {
            DType::I32 => (1, stored.col_bytes),
            _ => (stored.col_bytes, stored.col_bytes.saturating_mul(PER_WORD as u64)),
        };
        Self {
            entries: Strided { col_bytes, ..stored },
            four_bytes,
            of_tensor: scales.of_tensor.map(Strided::from).unwrap_or_default(),
            zero_points: scales.zero_points.map(Strided::from).unwrap_or_default(),
            row_shift: scales.rows_per_scale().ilog2(),
            k_shift: scales.k_per_scale().ilog2(),
        }
    }
}
