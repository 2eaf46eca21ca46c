//! The instruction descriptor of `tcgen05.mma`, and the element types that it names.

use std::sync::LazyLock;

use crate::fault::{Result, bail, ensure};
use crate::memory::{Chunk, read_value};
use crate::number::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    F16,
    Tf32,
    F8f6f4,
    Mxf8f6f4,
    Mxf4,
    Mxf4nvf4,
}

impl Kind {
    pub fn parse(modifier: &str) -> Option<Self> {
        Some(match modifier.strip_prefix("kind::")? {
            "f16" => Self::F16,
            "tf32" => Self::Tf32,
            "f8f6f4" => Self::F8f6f4,
            "mxf8f6f4" => Self::Mxf8f6f4,
            "mxf4" => Self::Mxf4,
            "mxf4nvf4" => Self::Mxf4nvf4,
            _ => return None,
        })
    }

    pub fn is_scaled(self) -> bool {
        matches!(self, Self::Mxf8f6f4 | Self::Mxf4 | Self::Mxf4nvf4)
    }

    /// K, which always takes 32 bytes of a row.
    pub fn depth(self) -> usize {
        match self {
            Self::Tf32 => 8,
            Self::F16 => 16,
            Self::F8f6f4 | Self::Mxf8f6f4 => 32,
            Self::Mxf4 | Self::Mxf4nvf4 => 64,
        }
    }

    fn element(self, code: u32) -> Result<Element> {
        Ok(match (self, code) {
            (Self::F16, 0) => Element::Wide(Format::F16),
            (Self::F16, 1) => Element::Wide(Format::Bf16),
            (Self::Tf32, 2) => Element::Wide(Format::Tf32),
            (Self::F8f6f4 | Self::Mxf8f6f4, 0) => Element::E4m3,
            (Self::F8f6f4 | Self::Mxf8f6f4, 1) => Element::E5m2,
            (Self::F8f6f4 | Self::Mxf8f6f4, 3 | 4) => bail!(Unsupported, "6-bit elements"),
            (Self::F8f6f4 | Self::Mxf8f6f4, 5) => Element::E2m1 { bytes_per_chunk: 8 },
            (Self::Mxf4 | Self::Mxf4nvf4, 1) => Element::E2m1 { bytes_per_chunk: 16 },
            _ => bail!(Undefined, "element type {code} in a tcgen05.mma of kind {self:?}"),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Wide(Format),
    E4m3,
    E5m2,
    /// The rest of a chunk is padding.
    E2m1 {
        bytes_per_chunk: usize,
    },
}

impl Element {
    /// The values of some chunks, in their order.
    pub fn decode(self, chunks: &[Chunk]) -> Vec<f32> {
        fn table(value: fn(u64) -> f64) -> [f32; 256] {
            std::array::from_fn(|code| value(code as u64) as f32)
        }
        static E4M3: LazyLock<[f32; 256]> =
            LazyLock::new(|| table(|code| Format::E4m3.decode(code)));
        static E5M2: LazyLock<[f32; 256]> =
            LazyLock::new(|| table(|code| Format::F16.decode(code << 8)));
        const E2M1: [f32; 16] =
            [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];
        let bytes = chunks.as_flattened();
        let look_up =
            |table: &[f32; 256]| bytes.iter().map(|&code| table[usize::from(code)]).collect();
        match self {
            Self::Wide(format) => {
                let codes = bytes.chunks_exact(format.bits() as usize / 8);
                codes.map(|code| format.decode(read_value(code)) as f32).collect()
            }
            Self::E4m3 => look_up(&E4M3),
            Self::E5m2 => look_up(&E5M2),
            Self::E2m1 { bytes_per_chunk } => {
                let pairs = chunks.iter().flat_map(|chunk| &chunk[..bytes_per_chunk]);
                pairs
                    .flat_map(|pair| [pair & 15, pair >> 4])
                    .map(|code| E2M1[usize::from(code)])
                    .collect()
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Side {
    pub element: Element,
    pub mn_major: bool,
    /// The byte of a tensor-memory cell that holds a row's first scale.
    pub first_scale: usize,
}

#[derive(Clone, Copy)]
pub struct Descriptor {
    /// Over both blocks of a pair.
    pub m: usize,
    pub n: usize,
    pub depth: usize,
    pub a: Side,
    pub b: Side,
    pub sign: f32,
    /// For each row; zero without block scaling.
    pub scales: usize,
    pub has_e4m3_scales: bool,
}

impl Descriptor {
    pub fn new(bits: u32, kind: Kind, scales: usize, cta_group: usize) -> Result<Self> {
        let field = |at: u32, width: u32| (bits >> at) & ((1 << width) - 1);
        ensure!(field(2, 1) == 0, Undefined, "a sparse descriptor in a dense tcgen05.mma");
        let reserved = match kind {
            Kind::F16 | Kind::Tf32 | Kind::F8f6f4 => 0xe080_0048,
            Kind::Mxf8f6f4 => 0x8700_004b,
            Kind::Mxf4 | Kind::Mxf4nvf4 => 0x0701_904b,
        };
        ensure!(
            bits & reserved == 0,
            Undefined,
            "reserved bits in instruction descriptor {bits:#x}"
        );
        ensure!(field(31, 1) == 0, Unsupported, "a tcgen05.mma with K = 96");
        let is_f32 = kind.is_scaled() || field(4, 2) == 1;
        ensure!(is_f32, Unsupported, "a tcgen05.mma with accumulators other than f32");

        let side = |ty: u32, transposed: u32, id: u32| -> Result<Side> {
            let (element, mn_major) = (kind.element(field(ty, 3))?, field(transposed, 1) == 1);
            let can_transpose = kind != Kind::Tf32 && !matches!(element, Element::E2m1 { .. });
            ensure!(
                !mn_major || can_transpose,
                Undefined,
                "this element type cannot be transposed"
            );
            let first_scale = if kind.is_scaled() { field(id, 2) as usize } else { 0 };
            let is_aligned = first_scale.is_multiple_of(scales.max(1));
            ensure!(is_aligned, Undefined, "scale ID {first_scale} with {scales} scales in a row");
            Ok(Side { element, mn_major, first_scale })
        };
        let (a, b) = (side(7, 15, 29)?, side(10, 16, 4)?);
        let is_mixed = kind == Kind::F16 && a.element != b.element;
        ensure!(!is_mixed, Undefined, "a tcgen05.mma of f16 with bf16");

        let (m, n) = ((field(24, 5) << 4) as usize, (field(17, 6) << 3) as usize);
        let n_step = cta_group * if b.mn_major && kind.depth() == 32 { 16 } else { 8 };
        let is_half = m == 64 * cta_group && (cta_group == 2 || !kind.is_scaled());
        let is_valid =
            (m == 128 * cta_group || is_half) && (1..=256).contains(&n) && n % n_step == 0;
        ensure!(is_valid, Undefined, "a tcgen05.mma of {m}x{n} for cta_group::{cta_group}");
        ensure!(!is_half || cta_group == 1, Unsupported, "a tcgen05.mma of 128 rows for a pair");

        let has_e4m3_scales = kind.is_scaled() && field(23, 1) == 0;
        ensure!(!has_e4m3_scales || scales == 4, Undefined, "UE4M3 scales need blocks of 16");
        let sign = if field(13, 1) == field(14, 1) { 1.0 } else { -1.0 };
        Ok(Self { m, n, depth: kind.depth(), a, b, sign, scales, has_e4m3_scales })
    }
}
