//! A product to time.

use std::fmt;
use std::str::FromStr;

use ferrogemm::internals::{
    AnyProduct, Input, Operation, Output, Part, Plan, Planned, ProductCase,
};
use ferrogemm::{DeviceSpec, Format, Result, Settings, Stream, TensorMut};

use crate::pools::{Pools, bytes, view};

/// Copies of a case's tensors take turns, so that no call finds its inputs in L2.
const ROTATED_BYTES: usize = 150 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub product: ProductCase,
    inputs: Vec<(Part, Output)>,
}

impl Case {
    fn bytes_of(&self, part: Part) -> usize {
        self.inputs.iter().find(|input| input.0 == part).map_or(0, |input| bytes(&input.1))
    }

    /// Bytes of one copy's values, scales and output.
    pub fn bytes(&self) -> [usize; 3] {
        let both = |part: fn(usize) -> Part| self.bytes_of(part(0)) + self.bytes_of(part(1));
        [both(Part::Values), both(Part::Scales), bytes(&self.product.output())]
    }

    pub fn copies(&self) -> usize {
        ROTATED_BYTES.div_ceil(self.bytes()[0])
    }

    /// # Safety
    /// Before the result runs, the pools must hold [`Case::copies`] times [`Case::bytes`], and the
    /// product's offsets.
    unsafe fn call(
        &self,
        pools: Pools,
        copy: usize,
    ) -> Result<(AnyProduct<'static>, TensorMut<'static>)> {
        let [values, scales, out] = self.bytes().map(|bytes| bytes * (copy % self.copies()));
        let input = |part| {
            let (_, tensor) =
                self.inputs.iter().find(|input| input.0 == part).expect("it is an input");
            let (offset, by_column) = match part {
                Part::Values(side) => (values + side * self.bytes_of(Part::Values(0)), false),
                // As engines lay out the scales of their tokens.
                Part::Scales(side) => (
                    scales + side * self.bytes_of(Part::Scales(0)),
                    self.product.kind.inputs[side] == Input::Scaled(Format::FP8_TOKEN),
                ),
                Part::Offsets => (0, false),
            };
            // SAFETY: passed on from the caller.
            unsafe { view(pools.of(part, tensor.dtype) + offset as u64, tensor, by_column) }
        };
        // SAFETY: likewise, and the output pool is never an input.
        let out = unsafe {
            TensorMut::assume_writable(view(pools.out + out as u64, &self.product.output(), false)?)
        };
        Ok((self.product.product(input)?, out))
    }

    /// The candidates of one planner, its favourite first: the mixed-input one's if there are any.
    pub fn candidates(&self, device: &DeviceSpec) -> Result<Vec<Plan>> {
        // SAFETY: the product never runs.
        let (product, out) = unsafe { self.call(Pools::IMAGINARY, 0)? };
        let mut plans = product.candidates(device, Settings::default(), &out.as_tensor())?;
        if plans.iter().any(|plan| plan.tiled().is_none()) {
            plans.retain(|plan| plan.tiled().is_none());
        }
        plans.sort_by(|first, second| first.microseconds().total_cmp(&second.microseconds()));
        Ok(plans)
    }

    /// # Safety
    /// The pools must hold [`Case::copies`] times [`Case::bytes`], and the product's offsets.
    pub unsafe fn run(&self, stream: &Stream, pools: Pools, copy: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        let (product, out) = unsafe { self.call(pools, copy)? };
        product.dispatch(stream, [out])
    }
}

impl FromStr for Case {
    type Err = Box<dyn std::error::Error>;

    fn from_str(line: &str) -> std::result::Result<Self, Self::Err> {
        let refusal = || format!("expected `OP M N K [GROUPS]`, got {line:?}");
        let mut words = line.split_whitespace();
        let kind = words.next().ok_or_else(refusal)?.parse()?;
        let mut size = || {
            let size = words.next().and_then(|word| word.parse().ok());
            size.filter(|size| (1..1 << 20).contains(size)).ok_or_else(refusal)
        };
        let product = ProductCase { kind, shape: [size()?, size()?, size()?], groups: size().ok() };
        Ok(Self { product, inputs: product.inputs()? })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ProductCase { kind, shape: [m, n, k], groups } = self.product;
        write!(formatter, "{kind} {m} {n} {k} {}", groups.unwrap_or(0))
    }
}
