//! A dense product, described by its sizes, types and layouts.

use ferrogemm::{DType, Gemm, Operand, Stream};

use crate::oracle::Expected;
use crate::{Array, Data, Factor, Layout, Placed, Rng, Scaling, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addend {
    None,
    /// Accumulates into the output.
    Output,
    Separate(DType, Layout),
}

/// Pairs are for `a` and `b`. Layouts see `b` as `[N, K]`, so row-major on both sides is NT.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: Option<usize>,
    pub shares_b: bool,
    pub input: DType,
    pub output: DType,
    pub scalings: [Scaling; 2],
    pub layouts: [Layout; 2],
    pub scale_layouts: [Layout; 2],
    pub out_layout: Layout,
    pub addend: Addend,
    pub bias: Option<(DType, Layout)>,
    pub alpha: f32,
    pub sm_limit: Option<u32>,
    pub dependent_launch: bool,
    pub data: Data,
    pub seed: u64,
}

impl Case {
    /// An NT product of exact data with BF16 output and, if FP8, the scales of a forward pass.
    pub fn new(input: DType, [m, n, k]: [usize; 3]) -> Self {
        Self {
            m,
            n,
            k,
            batch: None,
            shares_b: false,
            input,
            output: DType::BF16,
            scalings: [Scaling::Token, Scaling::Block],
            layouts: [Layout::ROWS; 2],
            scale_layouts: [Layout::ROWS; 2],
            out_layout: Layout::ROWS,
            addend: Addend::None,
            bias: None,
            alpha: 1.0,
            sm_limit: None,
            dependent_launch: true,
            data: Data::Exact,
            seed: 0,
        }
    }

    /// Runs the product and compares it with the oracle.
    pub fn check(target: &Target, case: &Self) {
        let inputs = case.generate();
        inputs.expected().check(&inputs.place(&target.stream).run(), case.data);
    }

    pub fn generate(&self) -> Inputs {
        let &Self { m, n, k, input, data, scalings, .. } = self;
        let rng = &mut Rng::with_seed(self.seed);
        let batch = self.batch.as_slice();
        let b_batch = if self.shares_b { &[] } else { batch };
        let out_shape = [batch, &[m, n]].concat();
        Inputs {
            case: *self,
            a: Factor::random(input, &[batch, &[m, k]].concat(), scalings[0], data, rng),
            b: Factor::random(input, &[b_batch, &[n, k]].concat(), scalings[1], data, rng),
            c: match self.addend {
                Addend::None => None,
                Addend::Output => Some(Array::random(self.output, &out_shape, data, rng)),
                Addend::Separate(dtype, _) => Some(Array::random(dtype, &out_shape, data, rng)),
            },
            bias: self.bias.map(|(dtype, _)| Array::random(dtype, &[n], data, rng)),
        }
    }
}

/// A case's numbers, which a test may edit.
#[derive(Clone, Debug)]
pub struct Inputs {
    pub case: Case,
    pub a: Factor,
    pub b: Factor,
    pub c: Option<Array>,
    pub bias: Option<Array>,
}

impl Inputs {
    pub fn expected(&self) -> Expected {
        Expected::product(&self.a, &self.b, self.case.alpha.into(), |[batch, row, col]| {
            self.c.as_ref().map_or(0.0, |c| c.row(batch, row)[col])
                + self.bias.as_ref().map_or(0.0, |bias| bias.values[col])
        })
    }

    pub fn place(&self, stream: &Stream) -> PlacedInputs {
        let case = self.case;
        let mut settings = stream.settings();
        (settings.sm_limit, settings.dependent_launch) = (case.sm_limit, case.dependent_launch);
        let place =
            |array: &Option<Array>, layout| Placed::input(stream, array.as_ref().unwrap(), layout);
        PlacedInputs {
            case,
            stream: stream.clone().with_settings(settings),
            a: PlacedFactor::new(stream, &self.a, case.layouts[0], case.scale_layouts[0]),
            b: PlacedFactor::new(stream, &self.b, case.layouts[1], case.scale_layouts[1]),
            c: match case.addend {
                Addend::Separate(_, layout) => Some(place(&self.c, layout)),
                _ => None,
            },
            bias: case.bias.map(|(_, layout)| place(&self.bias, layout)),
            accumulated: self.c.clone().filter(|_| case.addend == Addend::Output),
        }
    }
}

pub struct PlacedFactor {
    pub values: Placed,
    pub scales: Option<Placed>,
}

impl PlacedFactor {
    pub fn new(stream: &Stream, factor: &Factor, layout: Layout, scale_layout: Layout) -> Self {
        let scales = factor.scales.as_ref().map(|array| Placed::input(stream, array, scale_layout));
        Self { values: Placed::input(stream, &factor.values, layout), scales }
    }

    pub fn operand(&self) -> Operand<'_> {
        match &self.scales {
            Some(scales) => Operand::scaled(self.values.tensor(), scales.tensor()),
            None => self.values.tensor().into(),
        }
    }
}

/// A case's inputs on a device.
pub struct PlacedInputs {
    case: Case,
    /// Has the case's settings.
    pub stream: Stream,
    pub a: PlacedFactor,
    pub b: PlacedFactor,
    c: Option<Placed>,
    bias: Option<Placed>,
    accumulated: Option<Array>,
}

impl PlacedInputs {
    pub fn gemm(&self) -> Gemm<'_> {
        let mut gemm = Gemm::new(self.a.operand(), self.b.operand().t()).alpha(self.case.alpha);
        if let Some(bias) = &self.bias {
            gemm = gemm.bias(bias.tensor());
        }
        if let Some(c) = &self.c {
            gemm = gemm.c(c.tensor());
        }
        if self.accumulated.is_some() { gemm.accumulate() } else { gemm }
    }

    pub fn new_output(&self) -> Placed {
        let Case { batch, m, n, output, out_layout, .. } = self.case;
        let shape = [batch.as_slice(), &[m, n]].concat();
        match &self.accumulated {
            Some(c) => Placed::output(&self.stream, c, out_layout),
            None => Placed::blank(&self.stream, output, &shape, out_layout),
        }
    }

    /// Computes into a new output and reads it.
    pub fn run(&self) -> Array {
        let mut out = self.new_output();
        self.gemm().run(&self.stream, out.tensor_mut()).unwrap_or_else(|error| panic!("{error}"));
        out.read()
    }
}
