//! A product to time.

use std::fmt;
use std::str::FromStr;

use ferrogemm::internals::{
    AnyProduct, Input, Operation, Output, Part, Plan, Planned, ProductCase,
};
use ferrogemm::{
    DType, DeviceSpec, Error, Format, GroupedGemm, Linear, Result, RowGroups, Settings, Stream,
    TensorMut,
};

use crate::condition::{Condition, PADDING};
use crate::pools::{Pools, bytes, view};

/// Copies of a case's tensors take turns, so that no call finds its inputs in L2.
const ROTATED_BYTES: usize = 150 << 20;
const MOST_ENTRIES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub product: ProductCase,
    pub condition: Condition,
    /// What the pool of offsets must hold.
    pub entries: Vec<i32>,
    inputs: Vec<(Part, Output)>,
    output: Output,
}

#[allow(clippy::large_enum_variant)]
enum Call {
    Product(AnyProduct<'static>),
    Linear(Linear<'static>),
}

impl Case {
    fn bytes_of(&self, part: Part) -> usize {
        self.inputs.iter().find(|input| input.0 == part).map_or(0, |input| bytes(&input.1))
    }

    /// Bytes of one copy's values, scales and output.
    pub fn bytes(&self) -> [usize; 3] {
        let both = |part: fn(usize) -> Part| self.bytes_of(part(0)) + self.bytes_of(part(1));
        [both(Part::Values), both(Part::Scales), bytes(&self.output)]
    }

    pub fn copies(&self) -> usize {
        ROTATED_BYTES.div_ceil(self.bytes()[0])
    }

    /// # Safety
    /// Before the result runs, the pools must hold [`Case::copies`] times [`Case::bytes`], and the
    /// case's entries.
    unsafe fn call(&self, pools: Pools, copy: usize) -> Result<(Call, TensorMut<'static>)> {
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
                Part::ZeroPoints(_) => (scales, false),
                Part::Offsets => (0, false),
            };
            // SAFETY: passed on from the caller.
            unsafe { view(pools.of(part, tensor.dtype) + offset as u64, tensor, by_column) }
        };
        // SAFETY: likewise, and the output pool is never an input.
        let out = unsafe {
            TensorMut::assume_writable(view(pools.out + out as u64, &self.output, false)?)
        };
        let operand = |side| self.product.operand(side, input);
        let grouped =
            |groups| Ok::<_, Error>(GroupedGemm::new(operand(0)?, operand(1)?.t(), groups));
        let rows = |gemm| Call::Product(AnyProduct::Rows(gemm));
        let hinted = |mean| {
            Ok::<_, Error>(rows(
                grouped(RowGroups::Offsets(input(Part::Offsets)?))?.expected_rows(mean),
            ))
        };
        let call = match self.condition {
            Condition::Linear => Call::Linear(Linear::new(input(Part::Values(0))?, operand(1)?)),
            Condition::Padded => {
                rows(grouped(RowGroups::Labels(input(Part::Offsets)?))?.zero_padding(PADDING))
            }
            Condition::Underrated => hinted(self.product.shape[0].div_ceil(4))?,
            Condition::Overrated => hinted(self.product.shape[0] * 4)?,
            Condition::Plain | Condition::Alone | Condition::Skewed => {
                Call::Product(self.product.product(input)?)
            }
        };
        Ok((call, out))
    }

    /// The candidates of the usual route's planner and of any other's, each with its favourite first.
    pub fn candidates(&self, device: &DeviceSpec) -> Result<[Vec<Plan>; 2]> {
        // SAFETY: the product never runs.
        let (call, out) = unsafe { self.call(Pools::IMAGINARY, 0)? };
        let (settings, out) = (Settings::default(), &out.as_tensor());
        let mut plans = match call {
            Call::Product(product) => product.candidates(device, settings, out)?,
            Call::Linear(linear) => linear.candidates(device, settings, out)?,
        };
        let is_tiled = plans.first().is_some_and(|plan| plan.tiled().is_some());
        plans.sort_by(|first, second| first.microseconds().total_cmp(&second.microseconds()));
        Ok(plans.into_iter().partition(|plan| plan.tiled().is_some() == is_tiled).into())
    }

    /// # Safety
    /// The pools must hold [`Case::copies`] times [`Case::bytes`], and the case's entries.
    pub unsafe fn run(&self, stream: &Stream, pools: Pools, copy: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        match unsafe { self.call(pools, copy)? } {
            (Call::Product(product), out) => product.dispatch(stream, [out]),
            (Call::Linear(linear), out) => linear.run(stream, out),
        }
    }
}

impl FromStr for Case {
    type Err = Box<dyn std::error::Error>;

    fn from_str(line: &str) -> std::result::Result<Self, Self::Err> {
        let refusal = || format!("expected `OP M N K [GROUPS] [CONDITION]`, got {line:?}");
        let mut words: Vec<&str> = line.split_whitespace().collect();
        let condition = words.pop_if(|word| word.starts_with(char::is_alphabetic));
        let condition = condition.map_or(Ok(Condition::Plain), str::parse)?;
        let mut words = words.into_iter();
        let kind = words.next().ok_or_else(refusal)?.parse()?;
        let mut size = || {
            let size = words.next().and_then(|word| word.parse().ok());
            size.filter(|size| (1..MOST_ENTRIES).contains(size)).ok_or_else(refusal)
        };
        let product = ProductCase { kind, shape: [size()?, size()?, size()?], groups: size().ok() };
        let (mut inputs, mut output) = (product.inputs()?, product.output());
        let has_groups_of_rows = product.groups.is_some() && !kind.accumulates;
        let entries = condition.entries(&product);
        if (condition.needs_groups_of_rows() && !has_groups_of_rows) || entries.len() > MOST_ENTRIES
        {
            return Err(format!(
                "expected groups of fewer than {MOST_ENTRIES} rows in all, got {line:?}"
            )
            .into());
        }
        for (part, input) in &mut inputs {
            match (condition, *part) {
                (Condition::Linear, Part::Values(0)) => input.dtype = DType::BF16,
                (Condition::Padded, Part::Values(0) | Part::Scales(0) | Part::Offsets) => {
                    (input.shape[0], output.shape[0]) = (entries.len(), entries.len());
                }
                // A hint counts for no more rows than there are.
                (Condition::Overrated, Part::Values(0) | Part::Scales(0)) => {
                    input.shape[0] *= 4;
                    output.shape[0] = input.shape[0];
                }
                _ => {}
            }
        }
        Ok(Self { product, condition, entries, inputs, output })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ProductCase { kind, shape: [m, n, k], groups } = self.product;
        write!(formatter, "{kind} {m} {n} {k} {} {}", groups.unwrap_or(0), self.condition)
    }
}
