//! A product to time.

use std::fmt;
use std::str::FromStr;

use ferrogemm::DType::{BF16, E4M3, F32, U8};
use ferrogemm::internals::{MixedProblem, MixedTypes};
use ferrogemm::{
    DType, DeviceSpec, Gemm, GroupedGemm, Result, RowGroups, Settings, Stream, TensorMut,
};

use crate::operand::{Format, MXFP4, MXFP8, Pools, TOKEN_FP8, WIDE, view};
use crate::plan::{Models, Plan};

/// Copies of a case's tensors take turns, so that no call finds its inputs in L2.
const ROTATED_BYTES: usize = 150 << 20;

/// A name, the formats of `a` and `b`, and the output's type. An FP32 output is added to.
type Kind = (&'static str, [Format; 2], DType);

const KINDS: [Kind; 7] = [
    ("fp8", [TOKEN_FP8, Format(E4M3, Some((F32, 128, 128)))], BF16),
    ("wgrad", [TOKEN_FP8; 2], F32),
    ("bf16", [WIDE; 2], BF16),
    ("mxfp4", [WIDE, MXFP4], BF16),
    ("nvfp4", [WIDE, Format(U8, Some((E4M3, 1, 16)))], BF16),
    ("fp8_fp4", [TOKEN_FP8, MXFP4], BF16),
    ("mxfp8", [MXFP8; 2], BF16),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    kind: Kind,
    /// Zero for a dense product. Otherwise each group has within 30% of `m` rows.
    pub groups: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Case {
    /// Whether a decoding kernel computes it.
    pub fn is_mixed(&self) -> bool {
        let [_, Format(_, scales)] = self.kind.1;
        scales.is_some_and(|(dtype, ..)| dtype != F32)
    }

    /// Where each group starts, and the last one ends.
    pub fn offsets(&self) -> Vec<i32> {
        let spread = |group: usize| 0.7 + 0.6 * ((group + self.m) as f64 * 0.618_034).fract();
        let ends = (0..self.groups).scan(0, |end, group| {
            *end += (self.m as f64 * spread(group)) as i32;
            Some(*end)
        });
        std::iter::once(0).chain(ends).collect()
    }

    /// Rows of `a`, and matrices of `b`.
    fn extent(&self) -> (usize, usize) {
        if self.groups == 0 { (self.m, 1) } else { (self.groups * self.m * 13 / 10, self.groups) }
    }

    /// Bytes of one copy's values, scales and output.
    pub fn bytes(&self) -> [usize; 3] {
        let ((_, [a, b], output), (rows, matrices)) = (self.kind, self.extent());
        let (a, b) = (a.bytes(1, rows, self.k), b.bytes(matrices, self.n, self.k));
        [a[0] + b[0], a[1] + b[1], (rows * self.n * output.size()).next_multiple_of(1024)]
    }

    pub fn copies(&self) -> usize {
        ROTATED_BYTES.div_ceil(self.bytes()[0])
    }

    /// # Safety
    /// Before the result runs, the pools must hold [`Case::copies`] times [`Case::bytes`], and
    /// [`Case::offsets`].
    unsafe fn product(&self, pools: Pools, copy: usize) -> Result<(Product, TensorMut<'static>)> {
        let Self { kind: (_, [a, b], output), groups, n, k, .. } = *self;
        let (m, _) = self.extent();
        let [values, scales, out] = self.bytes().map(|bytes| bytes * (copy % self.copies()));
        let [a_values, a_scales] = a.bytes(1, m, k);
        let matrices = (groups > 0).then_some(groups);
        // SAFETY: passed on from the caller. The output pool is only ever written.
        unsafe {
            let a = a.operand(pools, [values, scales], None, [m, k])?;
            let b = b.operand(pools, [values + a_values, scales + a_scales], matrices, [n, k])?.t();
            let product = match (groups, output) {
                (0, F32) => Product::Dense(Gemm::new(a, b).accumulate()),
                (0, _) => Product::Dense(Gemm::new(a, b)),
                _ => {
                    let offsets = view(pools.offsets, DType::I32, &[groups + 1], &[1])?;
                    let gemm = GroupedGemm::new(a, b, RowGroups::Offsets(offsets));
                    Product::Grouped(gemm.expected_rows(self.m))
                }
            };
            let out = view(pools.out + out as u64, output, &[m, n], &[n, 1])?;
            Ok((product, TensorMut::assume_writable(out)))
        }
    }

    fn mixed_problem(&self) -> MixedProblem {
        let ((_, formats, output), is_grouped) = (self.kind, self.groups > 0);
        let [tokens, weights] = formats.map(|format| format.of_kernel(self.k));
        let types = MixedTypes { weights, tokens, output, addend: None, bias: None, is_grouped };
        let [batch, m, n, k] = [self.groups.max(1), self.m, self.n, self.k].map(|size| size as u32);
        MixedProblem { types, batch, m, n, k }
    }

    /// The planner's candidates, its favourite first.
    pub fn candidates(&self, device: &DeviceSpec) -> Result<Vec<Plan>> {
        let settings = Settings::default();
        let mut plans: Vec<Plan> = if self.is_mixed() {
            self.mixed_problem()
                .candidates(device, &settings)?
                .into_iter()
                .map(Plan::Mixed)
                .collect()
        } else {
            // SAFETY: the product never runs.
            let (product, out) = unsafe { self.product(Pools::IMAGINARY, 0)? };
            let plans = match product {
                Product::Dense(gemm) => gemm.candidates(device, settings, &out.as_tensor())?,
                Product::Grouped(gemm) => gemm.candidates(device, settings, &out.as_tensor())?,
            };
            plans.into_iter().map(|plan| Plan::Gemm(plan.into())).collect()
        };
        let estimate = |plan: &Plan| plan.microseconds_under(&Models::FITTED);
        plans.sort_by(|first, second| estimate(first).total_cmp(&estimate(second)));
        Ok(plans)
    }

    /// # Safety
    /// The pools must hold [`Case::copies`] times [`Case::bytes`], and [`Case::offsets`].
    pub unsafe fn run(&self, stream: &Stream, pools: Pools, copy: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        match unsafe { self.product(pools, copy)? } {
            (Product::Dense(gemm), out) => gemm.run(stream, out),
            (Product::Grouped(gemm), out) => gemm.run(stream, out),
        }
    }
}

enum Product {
    Dense(Gemm<'static>),
    Grouped(GroupedGemm<'static>),
}

impl FromStr for Case {
    type Err = String;

    fn from_str(line: &str) -> std::result::Result<Self, String> {
        let refusal = || {
            let kinds = KINDS.map(|(name, ..)| name).join("|");
            format!("expected `{kinds} M N K [GROUPS]`, got {line:?}")
        };
        let mut words = line.split_whitespace();
        let first = words.next();
        let kind = KINDS.into_iter().find(|&(name, ..)| Some(name) == first).ok_or_else(refusal)?;
        let mut size = || {
            words
                .next()
                .and_then(|word| word.parse().ok())
                .filter(|size| (1..1 << 20).contains(size))
                .ok_or_else(refusal)
        };
        Ok(Self { kind, m: size()?, n: size()?, k: size()?, groups: size().unwrap_or(0) })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind: (name, ..), groups, m, n, k } = self;
        write!(formatter, "{name} {m} {n} {k} {groups}")
    }
}
