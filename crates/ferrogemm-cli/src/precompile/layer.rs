//! The layers that can be prepared for, and the calls that each stands for.

use std::cell::Cell;
use std::fmt;
use std::str::FromStr;

use ferrogemm::DType::{BF16, E4M3, F32, I32, I64, U8};
use ferrogemm::{
    Block, DType, GroupedGemm, IndexerKeys, IndexerLogits, IndexerTopK, Moe, Operand, Quantize,
    Result, RowGroups, Stream, Tensor, TensorMut,
};

use crate::case::Op;
use crate::explain::placeholder;

pub const LARGEST_SIZE: usize = 1 << 20;
pub const MOST_EXPERTS: usize = 4096;
const PAGE_KEYS: usize = 64;
/// The most queries that a sequence has in one step of speculative decoding.
const MOST_STEPS: usize = 4;

/// `[N, K]`, or one such matrix for each expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weights {
    pub experts: Option<usize>,
    pub n: usize,
    pub k: usize,
}

impl FromStr for Weights {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let size = |part: &str| part.trim().parse().ok().filter(|n| (1..=LARGEST_SIZE).contains(n));
        match text.split(['x', 'X', ',']).map(size).collect::<Vec<_>>()[..] {
            [Some(n), Some(k)] => Ok(Self { experts: None, n, k }),
            [experts @ Some(..=MOST_EXPERTS), Some(n), Some(k)] => Ok(Self { experts, n, k }),
            _ => Err(format!(
                "expected NxK or GxNxK, such as 7168x2048, with sizes from 1 to {LARGEST_SIZE} \
                 and at most {MOST_EXPERTS} experts"
            )),
        }
    }
}

/// One device's share of an FP8 mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Experts {
    pub local: usize,
    pub total: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub intermediate: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    Product(Op, Weights),
    Moe(Experts),
    Indexer { heads: usize, head_size: usize },
}

impl Layer {
    pub fn product(op: Op, weights: Weights) -> std::result::Result<Self, &'static str> {
        if op == Op::Wgrad && weights.experts.is_some() {
            return Err("--op wgrad takes no experts");
        }
        Ok(Self::Product(op, weights))
    }

    /// Makes the layer's calls for `m` tokens, on a stream that touches no memory.
    pub fn call(&self, stream: &Stream, m: usize) -> Result<()> {
        let views = Views::default();
        match *self {
            Self::Product(op, Weights { experts: None, n, k }) => dense(stream, op, [m, n, k]),
            Self::Product(op, Weights { experts: Some(groups), n, k }) => {
                // Plans follow the rows in all while some groups are empty, then those of a group.
                grouped(stream, op, groups, [m, n, k])?;
                grouped(stream, op, groups, [(m * groups).min(i32::MAX as usize), n, k])
            }
            Self::Moe(Experts { local, total, top_k, hidden, intermediate }) => {
                let gate_up = views.operand(&[local, 2 * intermediate, hidden], Block::PerBlock)?;
                let down = views.operand(&[local, hidden, intermediate], Block::PerBlock)?;
                let (tokens, weights) =
                    (views.input(BF16, &[m, hidden])?, views.input(F32, &[m, top_k])?);
                [I32, I64].into_iter().try_for_each(|id| {
                    Moe::new(tokens, views.input(id, &[m, top_k])?, weights, gate_up, down)
                        .total_experts(total)
                        .run(stream, views.output(BF16, &[m, hidden])?)
                })
            }
            // Of all sizes, only the queries in a decoding step change these kernels.
            Self::Indexer { heads, head_size } if m == 1 => {
                (0..=MOST_STEPS).try_for_each(|steps| indexer(stream, steps, heads, head_size))
            }
            Self::Indexer { .. } => Ok(()),
        }
    }
}

fn dense(stream: &Stream, op: Op, [m, n, k]: [usize; 3]) -> Result<()> {
    let views = Views::default();
    // A weight gradient sums over the tokens.
    let [m, n, k] = if op == Op::Wgrad { [n, k, m.next_multiple_of(128)] } else { [m, n, k] };
    let [a, b] = views.factors(op, &[m, k], &[n, k])?;
    op.gemm([a, b]).run(stream, views.output(op.output_type(), &[m, n])?)?;
    if op != Op::Fp8 {
        return Ok(());
    }
    Quantize::new(views.input(BF16, &[m, k])?, Block::PerToken).run(
        stream,
        views.output(E4M3, &[m, k])?,
        views.output(F32, &Block::PerToken.scale_shape(m, k))?,
    )
}

/// The other descriptions of groups use some of the same kernels.
fn grouped(stream: &Stream, op: Op, groups: usize, [m, n, k]: [usize; 3]) -> Result<()> {
    let views = Views::default();
    let [a, b] = views.factors(op, &[m, k], &[groups, n, k])?;
    GroupedGemm::new(a, b.t(), RowGroups::Labels(views.input(I32, &[m])?))
        .run(stream, views.output(BF16, &[m, n])?)
}

/// Zero `steps` stand for prefill.
fn indexer(stream: &Stream, steps: usize, heads: usize, head_size: usize) -> Result<()> {
    let (views, sequences, pages) = (Views::default(), 2, 64);
    let (rows, cols) = (sequences * steps.max(1), pages * PAGE_KEYS);
    let bounds = views.input(I32, &[sequences])?;
    let (q, keys) = if steps == 0 {
        let (values, scales) = (views.input(E4M3, &[cols, head_size])?, views.input(F32, &[cols])?);
        let keys = IndexerKeys::ranged(values, scales, bounds, bounds);
        (views.input(E4M3, &[rows, heads, head_size])?, keys)
    } else {
        let cache = views.input(U8, &[pages, PAGE_KEYS, 1, head_size + size_of::<f32>()])?;
        let keys = IndexerKeys::paged(cache, views.input(I32, &[sequences, pages])?, bounds);
        (views.input(E4M3, &[sequences, steps, heads, head_size])?, keys)
    };
    let weights = views.input(F32, &[rows, heads])?;
    IndexerLogits::new(q, weights, keys).run(stream, views.output(F32, &[rows, cols])?)?;
    IndexerTopK::new(q, weights, keys).run(stream, views.output(I32, &[rows, pages])?)
}

/// Hands out views that never overlap.
#[derive(Default)]
struct Views {
    count: Cell<u64>,
}

impl Views {
    fn input(&self, dtype: DType, shape: &[usize]) -> Result<Tensor<'static>> {
        self.count.set(self.count.get() + 1);
        placeholder(self.count.get(), dtype, shape)
    }

    fn output(&self, dtype: DType, shape: &[usize]) -> Result<TensorMut<'static>> {
        // SAFETY: nothing is written.
        self.input(dtype, shape).map(|view| unsafe { TensorMut::assume_writable(view) })
    }

    fn operand(&self, shape: &[usize], block: Block) -> Result<Operand<'static>> {
        let (batch, &[rows, k]) = shape.split_last_chunk().expect("operands are matrices");
        let scales = self.input(F32, &[batch, &block.scale_shape(rows, k)].concat())?;
        Ok(Operand::scaled(self.input(E4M3, shape)?, scales))
    }

    fn factors(&self, op: Op, a: &[usize], b: &[usize]) -> Result<[Operand<'static>; 2]> {
        Ok(match op.blocks() {
            Some([for_a, for_b]) => [self.operand(a, for_a)?, self.operand(b, for_b)?],
            None => [self.input(BF16, a)?.into(), self.input(BF16, b)?.into()],
        })
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Product(op, Weights { experts, n, k }) => {
                let experts = experts.map(|count| format!("{count}x")).unwrap_or_default();
                write!(formatter, "{} {experts}{n}x{k}", op.name())
            }
            Self::Moe(Experts { local, total, top_k, hidden, intermediate }) => write!(
                formatter,
                "moe with {local} of {total} experts, top {top_k}, {hidden} by {intermediate}"
            ),
            Self::Indexer { heads, head_size } => {
                write!(formatter, "indexer with {heads} heads of {head_size}")
            }
        }
    }
}
