//! A product to time, laid out in pools of device memory.

use std::fmt;
use std::str::FromStr;

use ferrogemm::internals::GemmPlan;
use ferrogemm::{
    DType, Device, DeviceSpec, Gemm, GroupedGemm, Operand, Result, RowGroups, Settings, Stream,
    Tensor, TensorMut,
};

/// Copies of a case's tensors take turns, so that no call finds its inputs in L2.
const ROTATED_BYTES: usize = 150 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// 1x128 by 128x128 scales, BF16 output.
    Fp8,
    /// 1x128 scales on both sides, added to an FP32 output.
    Wgrad,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub kind: Kind,
    /// Zero for a dense product. Otherwise each group has within 30% of `m` rows.
    pub groups: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// Where each pool starts. Planning needs only their alignment.
#[derive(Clone, Copy)]
pub struct Pools {
    pub fp8: u64,
    pub bf16: u64,
    pub scales: u64,
    pub out: u64,
    pub offsets: u64,
}

impl Pools {
    pub const IMAGINARY: Self =
        Self { fp8: 1 << 40, bf16: 2 << 40, scales: 3 << 40, out: 4 << 40, offsets: 5 << 40 };
}

impl Case {
    fn types(&self) -> (DType, DType) {
        match self.kind {
            Kind::Fp8 => (DType::E4M3, DType::BF16),
            Kind::Wgrad => (DType::E4M3, DType::F32),
            Kind::Bf16 => (DType::BF16, DType::BF16),
        }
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
        let ((input, output), (rows, matrices)) = (self.types(), self.extent());
        let lines = rows.next_multiple_of(4) + matrices * self.n.next_multiple_of(4);
        [
            lines * self.k * input.size(),
            lines * self.k.div_ceil(128) * 4,
            rows * self.n * output.size(),
        ]
        .map(|bytes| bytes.next_multiple_of(1024))
    }

    pub fn copies(&self) -> usize {
        ROTATED_BYTES.div_ceil(self.bytes()[0])
    }

    /// # Safety
    /// Before the result runs, the pools must hold [`Case::copies`] times [`Case::bytes`], and
    /// [`Case::offsets`].
    unsafe fn product(&self, pools: Pools, copy: usize) -> Result<(Product, TensorMut<'static>)> {
        let Self { kind, groups, n, k, .. } = *self;
        let ((input, output), (m, matrices)) = (self.types(), self.extent());
        let [values, scales, out] =
            self.bytes().map(|bytes| (bytes * (copy % self.copies())) as u64);
        let values = values + if kind == Kind::Bf16 { pools.bf16 } else { pools.fp8 };
        let (scales, k_blocks, padded_m) =
            (scales + pools.scales, k.div_ceil(128), m.next_multiple_of(4));
        // SAFETY: passed on from the caller.
        let view = |address, dtype, shape: &[usize], strides: &[usize]| unsafe {
            Tensor::from_raw_parts(address, dtype, Device::Cuda(0), shape, strides)
        };
        let stack = |address, dtype, [rows, cols]: [usize; 2], [down, across]: [usize; 2]| {
            let skipped = usize::from(groups == 0);
            view(
                address,
                dtype,
                &[matrices, rows, cols][skipped..],
                &[rows * cols, down, across][skipped..],
            )
        };
        let a = view(values, input, &[m, k], &[k, 1])?;
        let b = stack(values + (m * k * input.size()) as u64, input, [n, k], [k, 1])?;
        let a_scales = view(scales, DType::F32, &[m, k_blocks], &[1, padded_m])?;
        let b_scales = scales + (padded_m * k_blocks * 4) as u64;
        let scaled = |b_scales| (Operand::scaled(a, a_scales), Operand::scaled(b, b_scales));
        let (a, b) = match kind {
            Kind::Fp8 => {
                scaled(stack(b_scales, DType::F32, [n.div_ceil(128), k_blocks], [k_blocks, 1])?)
            }
            Kind::Wgrad => scaled(stack(b_scales, DType::F32, [n, k_blocks], [1, n])?),
            Kind::Bf16 => (a.into(), b.into()),
        };
        let product = match (groups, kind) {
            (0, Kind::Wgrad) => Product::Dense(Gemm::new(a, b.t()).accumulate()),
            (0, _) => Product::Dense(Gemm::new(a, b.t())),
            _ => {
                let offsets =
                    RowGroups::Offsets(view(pools.offsets, DType::I32, &[groups + 1], &[1])?);
                Product::Grouped(GroupedGemm::new(a, b.t(), offsets).expected_rows(self.m))
            }
        };
        // SAFETY: the output pool is only ever written.
        Ok((product, unsafe {
            TensorMut::assume_writable(view(out + pools.out, output, &[m, n], &[n, 1])?)
        }))
    }

    /// The planner's candidates, its favourite first.
    pub fn candidates(&self, device: &DeviceSpec) -> Result<Vec<GemmPlan>> {
        // SAFETY: the product never runs.
        let mut plans = match unsafe { self.product(Pools::IMAGINARY, 0)? } {
            (Product::Dense(gemm), out) => {
                gemm.candidates(device, Settings::default(), &out.as_tensor())?
            }
            (Product::Grouped(gemm), out) => {
                gemm.candidates(device, Settings::default(), &out.as_tensor())?
            }
        };
        plans.sort_by(|first, second| first.microseconds.total_cmp(&second.microseconds));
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
        let refusal = || format!("expected `fp8|wgrad|bf16 M N K [GROUPS]`, got {line:?}");
        let mut words = line.split_whitespace();
        let kind = match words.next() {
            Some("fp8") => Kind::Fp8,
            Some("wgrad") => Kind::Wgrad,
            Some("bf16") => Kind::Bf16,
            _ => return Err(refusal()),
        };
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
        write!(
            formatter,
            "{} {} {} {} {}",
            format!("{:?}", self.kind).to_lowercase(),
            self.m,
            self.n,
            self.k,
            self.groups
        )
    }
}
