use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::DType::{BF16, F16, F32, I64};
use crate::cuda::recorder::RecordedKernel;
use crate::jit::KernelSpec;
use crate::jit::tests::Probe;
use crate::op::rehearsal::{LayerCall, is_rehearsing};
use crate::sample::Rig;
use crate::{Error, Format, Linear, Moe, Settings, Stream};

const LONG: Duration = Duration::from_secs(600);

fn h100() -> DeviceSpec {
    DeviceSpec::named("h100").unwrap()
}

fn kernels_of(
    settings: Settings,
    call: impl FnOnce(&mut Rig) -> Result<()>,
) -> Vec<RecordedKernel> {
    let recorder = Arc::<Recorder>::default();
    call(&mut Rig::new(&recorder.stream(h100()).with_settings(settings))).unwrap();
    recorder.kernels()
}

fn rehearsed(call: impl FnOnce(&mut Rig) -> Result<()>) -> Arc<dyn LayerCall> {
    let (run, mut noted) = rehearse(None, || kernels_of(Settings::default(), call));
    assert!(run.is_empty() && !is_rehearsing());
    noted.remove(0).layer.unwrap()
}

fn linear(rig: &mut Rig, format: Format, shape @ [n, k]: [usize; 2], m: usize) -> Result<()> {
    let float = [BF16, F16][n / 128 % 2];
    let (x, weight) = (rig.reals(float, &[m, k])?, rig.quantized(format, &[], shape)?);
    let (call, bias) = (Linear::new(x.view(), weight.operand()), rig.reals(float, &[n])?);
    rig.run(&if k % 256 == 0 { call } else { call.bias(bias.view()) }).map(drop)
}

fn experts(rig: &mut Rig, format: Format, [inner, hidden]: [usize; 2], m: usize) -> Result<()> {
    let (x, ids) = (rig.reals(BF16, &[m, hidden])?, rig.integers(I64, &[m, 4])?);
    let weights = rig.reals(F32, &[m, 4])?;
    let up = rig.quantized(format, &[64], [2 * inner, hidden])?;
    let down = rig.quantized(format, &[64], [hidden, inner])?;
    rig.run(&Moe::new(x.view(), ids.view(), weights.view(), up.operand(), down.operand())).map(drop)
}

/// Against real calls, at counts that are planned for and at counts inside windows.
#[test]
fn one_call_gives_the_kernels_for_any_token_count() {
    let random = &mut Rng::with_seed(1);
    for name in ["block", "row", "mxfp8", "mxfp4", "nvfp4", "int4_g64_zp"] {
        for layer in [linear, experts] {
            let shape = [(); 2].map(|()| 128 * random.usize(2..40));
            let call = |rig: &mut Rig, m| layer(rig, name.parse()?, shape, m);
            let noted = rehearsed(|rig| call(rig, 1));
            let settings =
                Settings { batch_invariant: random.usize(..4) == 0, ..Settings::default() };
            let searches = Vec::from_iter(backlog::searches(&*noted, Backlog::MOST_TOKENS));
            let sparse = Vec::from_iter(searches.iter().filter(|search| search.widest_window > 1));
            let mut first = searches[0].clone();
            first.tokens = 1..=40;
            for search in [&first, *random.choice(&sparse).unwrap()] {
                // SAFETY: a search's stream only records.
                let make = |stream: &Stream, m| unsafe { noted.make(stream, m) };
                let found = search.kernels(&h100(), settings, make).unwrap();
                for m in (0..40).map(|_| random.usize(search.tokens.clone())) {
                    for kernel in kernels_of(settings, |rig| call(rig, m)) {
                        assert!(found.contains(&kernel), "{shape:?} at {m}: {}", kernel.name());
                    }
                }
            }
        }
    }
}

#[test]
fn equal_layers_are_planned_once_wherever_they_lie() {
    let description = |shape, padding| {
        let layer = rehearsed(|rig| {
            rig.reals(F32, &[padding])?;
            linear(rig, Format::FP8_BLOCK, shape, 1)
        });
        format!("{layer:?}")
    };
    assert_eq!(description([256, 256], 1), description([256, 256], 9999));
    assert_ne!(description([256, 256], 1), description([512, 256], 1));
}

#[test]
fn a_failure_is_reported_once_and_is_tried_again() {
    let backlog: &'static Backlog = Box::leak(Box::default());
    let target = Target::of(&Arc::<Recorder>::default().gpu(h100()));
    let broken = Probe("#error planted".into(), 1);
    for _ in 0..2 {
        let kernels = kernels_of(Settings::default(), |rig| rig.load([broken.clone()]));
        backlog.add_kernels(kernels, target).unwrap();
        let error = backlog.wait(LONG).unwrap_err();
        assert!(matches!(&error, Error::Compile { log, .. } if log.contains("planted")), "{error}");
        assert!(backlog.wait(LONG).unwrap());
    }
}
