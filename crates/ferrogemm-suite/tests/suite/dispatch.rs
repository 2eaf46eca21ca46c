//! The one dispatch of products: its plans are what runs, and every route gives the same sums.

use std::sync::Arc;

use ferrogemm::DType::{BF16, F32, I32};
use ferrogemm::internals::{
    Array, KernelSpec, Operation, Output, Part, Plan, Planned, ProductCase, ProductKind, Recorder,
    encode,
};
use ferrogemm::{DeviceSpec, Linear, Operand, Stream};
use ferrogemm_suite::{Kind, Rng, Target, Test, forcing, tests};

use crate::faults::assert_blames;

pub fn tests() -> Vec<Test> {
    tests![
        Kind::KERNELS => both_routes_give_the_same_sums;
        &[Kind::Cpu] => plans_list_what_runs, a_layer_plans_its_quantizing, unknown_plans_are_refused;
    ]
}

/// A case's inputs, whose sums are exact in any order, and its output.
struct Placed {
    case: ProductCase,
    inputs: Vec<(Part, Array)>,
    out: Array,
}

impl Placed {
    fn new(stream: &Stream, kind: &str, shape: [usize; 3], groups: Option<usize>) -> Self {
        let (case, rng) =
            (ProductCase { kind: kind.parse().unwrap(), shape, groups }, &mut Rng::with_seed(1));
        let mut drawn = |Output { dtype, shape }: Output, choices: &[f32]| {
            let count = shape.iter().product::<usize>() * dtype.values_per_element();
            let numbers: Vec<_> = (0..count).map(|_| choices[rng.usize(..choices.len())]).collect();
            Array::upload(stream, dtype, &shape, &encode(dtype, &numbers)).unwrap()
        };
        let out = drawn(Output { dtype: F32, ..case.output() }, &[1.0]);
        let offsets: Vec<_> = case.offsets().into_iter().flat_map(i32::to_le_bytes).collect();
        let inputs = case.inputs().unwrap().into_iter().map(|(part, input)| match part {
            Part::Values(_) => (part, drawn(input, &[-2.0, -1.0, 0.0, 1.0, 3.0])),
            Part::Scales(_) => (part, drawn(input, &[0.5, 1.0])),
            Part::ZeroPoints(_) => (part, drawn(input, &[6.0, 9.0])),
            Part::Offsets => (part, Array::upload(stream, I32, &input.shape, &offsets).unwrap()),
        });
        Self { case, inputs: inputs.collect(), out }
    }

    fn candidates(&self, device: &DeviceSpec, stream: &Stream) -> Vec<Plan> {
        let product = self.case.product(|part| Ok(find(&self.inputs, part).view())).unwrap();
        product.ranked(device, stream.settings(), &self.out.view()).unwrap()
    }

    fn run(&mut self, stream: &Stream) -> ferrogemm::Result<Vec<f32>> {
        let product = self.case.product(|part| Ok(find(&self.inputs, part).view()))?;
        product.dispatch(stream, [self.out.view_mut()])?;
        self.out.download(stream)
    }
}

fn find(inputs: &[(Part, Array)], part: Part) -> &Array {
    &inputs.iter().find(|input| input.0 == part).unwrap().1
}

fn both_routes_give_the_same_sums(target: &Target) {
    let (stream, device, shape) =
        (&target.stream, target.gpu.as_ref().unwrap().spec(), [9, 136, 256]);
    for (kind, groups) in [("mxfp4", None), ("token:e4m3_e8m0_128x128", Some(3))] {
        let expected =
            Placed::new(&Stream::cpu(), kind, shape, groups).run(&Stream::cpu()).unwrap();
        let plans = Placed::new(stream, kind, shape, groups).candidates(device, stream);
        for is_tiled in [false, true] {
            let plan = plans.iter().find(|plan| plan.tiled().is_some() == is_tiled).unwrap();
            let forced = forcing(stream, Some(plan.name()));
            assert!(
                Placed::new(stream, kind, shape, groups).run(&forced).unwrap() == expected,
                "{kind}: {plan}"
            );
        }
    }
}

/// The kernels that `call` asks of such a GPU are the plan's, and at most one for each operand of
/// each pre-pass.
fn assert_runs_as_planned(device: &DeviceSpec, call: impl FnOnce(&Stream) -> Plan) -> String {
    let recorder = Arc::<Recorder>::default();
    let plan = call(&recorder.stream(device.clone()));
    let (kernels, text) = (recorder.kernels(), plan.to_string());
    let (passes, others) = (text.matches("pre-pass:").count(), kernels.len() - 1);
    assert!(kernels.iter().any(|kernel| kernel.source() == plan.kernel().source()), "{text}");
    assert!(others <= 2 * passes && (others > 0) == (passes > 0), "{text}: {others} other kernels");
    text
}

fn plans_list_what_runs(_: &Target) {
    let rng = &mut Rng::with_seed(5);
    let others = ["mxfp4:mxfp4", "row:row", "mxfp8:mxfp8+", "token:e4m3_e8m0_128x128"];
    for kind in ProductKind::NAMED.iter().map(|named| named.0).chain(others) {
        for model in ["h100", "a100", "b200"] {
            let device = DeviceSpec::named(model).unwrap();
            let shape = [[1, 40, 520][rng.usize(..3)], 520, [70, 128][rng.usize(..2)]];
            let groups = rng.bool().then_some(2);
            assert_runs_as_planned(&device, |stream| {
                let mut placed = Placed::new(stream, kind, shape, groups);
                placed.run(stream).unwrap();
                placed.candidates(&device, stream)[0]
            });
        }
    }
}

fn a_layer_plans_its_quantizing(_: &Target) {
    let device = DeviceSpec::named("h100").unwrap();
    for (kind, m, pass) in [
        ("fp8", 17, "quantize a to token"),
        ("mxfp8", 16, "quantize a to mxfp8"),
        ("mxfp8", 512, "round a"),
    ] {
        let text = assert_runs_as_planned(&device, |stream| {
            let Placed { inputs, mut out, .. } = Placed::new(stream, kind, [m, 512, 128], None);
            let weight = Operand::scaled(
                find(&inputs, Part::Values(1)).view(),
                find(&inputs, Part::Scales(1)).view(),
            );
            let x = Array::upload(stream, BF16, &[m, 128], &vec![0; m * 256]).unwrap();
            let linear = Linear::new(x.view(), weight);
            linear.run(stream, out.view_mut()).unwrap();
            linear.plan(&device, stream.settings(), &out.view()).unwrap()
        });
        assert!(text.contains(pass) && text.matches("pre-pass:").count() == 1, "{text}");
    }
}

fn unknown_plans_are_refused(_: &Target) {
    let recorder = Arc::<Recorder>::default();
    let stream = recorder.stream(DeviceSpec::named("h100").unwrap());
    for (kind, plan) in
        [("fp8", "mma_16x8_warps4_stages2"), ("nvfp4", "64x64"), ("bf16", "64x65"), ("mxfp8", "")]
    {
        let mut placed = Placed::new(&stream, kind, [8, 64, 128], None);
        assert_blames(placed.run(&forcing(&stream, Some(plan))).map(drop), "tiling");
    }
    assert!(recorder.kernels().is_empty());
}
