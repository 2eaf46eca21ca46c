//! The products that the command can time or explain.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use clap::ValueEnum;
use ferrogemm::{Block, DType, Gemm, Operand, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Op {
    /// FP8 with 1x128 by 128x128 scales, into BF16
    Fp8,
    /// FP8 with 1x128 scales on both sides, added to FP32
    Wgrad,
    /// BF16 into BF16
    Bf16,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::Wgrad => "wgrad",
            Self::Bf16 => "bf16",
        }
    }

    pub fn input_type(self) -> DType {
        if self == Self::Bf16 { DType::BF16 } else { DType::E4M3 }
    }

    pub fn output_type(self) -> DType {
        if self.accumulates() { DType::F32 } else { DType::BF16 }
    }

    /// What shares a scale in the activations and in the weights.
    pub fn blocks(self) -> Option<[Block; 2]> {
        match self {
            Self::Fp8 => Some([Block::PerToken, Block::PerBlock]),
            Self::Wgrad => Some([Block::PerToken, Block::PerToken]),
            Self::Bf16 => None,
        }
    }

    pub fn accumulates(self) -> bool {
        self == Self::Wgrad
    }

    /// The product of `[M, K]` activations and `[N, K]` weights.
    pub fn gemm<'a>(self, [a, b]: [Operand<'a>; 2]) -> Gemm<'a> {
        let gemm = Gemm::new(a, b.t());
        if self.accumulates() { gemm.accumulate() } else { gemm }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = |part: &str| Some(part.parse::<NonZeroU32>().ok()?.get() as usize);
        match text.split(['x', 'X', ',']).map(size).collect::<Vec<_>>()[..] {
            [Some(m), Some(n), Some(k)] => Ok(Self { m, n, k }),
            _ => Err("expected MxNxK with sizes from 1 to 2^32 - 1, such as 4096x7168x2048"),
        }
    }
}

/// The sizes of one row-major factor, whose columns run along K.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    pub shape: [usize; 2],
    pub block: Option<Block>,
}

impl Factor {
    pub fn scale_shape(&self) -> Option<[usize; 2]> {
        self.block.map(|block| block.scale_shape(self.shape[0], self.shape[1]))
    }

    /// Joins the views that `values` and `scales` give for this factor's shapes.
    pub fn operand<'a>(
        &self,
        values: impl FnOnce(&[usize; 2]) -> ferrogemm::Result<Tensor<'a>>,
        scales: impl FnOnce(&[usize; 2]) -> ferrogemm::Result<Tensor<'a>>,
    ) -> ferrogemm::Result<Operand<'a>> {
        let values = values(&self.shape)?;
        Ok(match self.scale_shape() {
            Some(shape) => Operand::scaled(values, scales(&shape)?),
            None => values.into(),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub op: Op,
    pub shape: Shape,
}

impl Case {
    pub const fn new(op: Op, [m, n, k]: [usize; 3]) -> Self {
        Self { op, shape: Shape { m, n, k } }
    }

    pub fn factors(&self) -> [Factor; 2] {
        let Shape { m, n, k } = self.shape;
        let [a_block, b_block] = self.op.blocks().map_or([None; 2], |blocks| blocks.map(Some));
        [Factor { shape: [m, k], block: a_block }, Factor { shape: [n, k], block: b_block }]
    }

    pub fn out_shape(&self) -> [usize; 2] {
        [self.shape.m, self.shape.n]
    }

    pub fn flops(&self) -> f64 {
        2.0 * bytes_of(self.out_shape(), DType::U8) * self.shape.k as f64
    }

    /// What a call must read: values, scales and the output that it adds to.
    pub fn input_bytes(&self) -> f64 {
        let factors = self.factors().map(|factor| {
            let scales = factor.scale_shape().map_or(0.0, |shape| bytes_of(shape, DType::F32));
            bytes_of(factor.shape, self.op.input_type()) + scales
        });
        factors[0] + factors[1] + if self.op.accumulates() { self.output_bytes() } else { 0.0 }
    }

    pub fn output_bytes(&self) -> f64 {
        bytes_of(self.out_shape(), self.op.output_type())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { m, n, k } = self.shape;
        write!(formatter, "{} {m}x{n}x{k}", self.op.name())
    }
}

fn bytes_of([rows, cols]: [usize; 2], dtype: DType) -> f64 {
    rows as f64 * cols as f64 * dtype.size() as f64
}
