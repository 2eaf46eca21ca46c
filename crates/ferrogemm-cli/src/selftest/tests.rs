//! The families are also the list of what every architecture must compile and simulate.

use std::sync::Arc;

use ferrogemm::DeviceSpec;
use ferrogemm::internals::{BuildOptions, KernelSpec, Recorder, compile};
use ferrogemm_sim::Simulator;

use super::*;

fn simulator(model: &str) -> Simulator {
    let mut spec = DeviceSpec::named(model).unwrap();
    spec.sm_count = 4;
    Simulator::new(spec, 0)
}

/// The report, and the error if there is one.
fn report(simulator: &Simulator, families: &[Sample]) -> (String, Option<String>) {
    let mut out = Vec::new();
    let error = check(&streams(&simulator.gpu()).unwrap(), families, &mut out).err();
    (String::from_utf8(out).unwrap(), error.map(|error| error.to_string()))
}

fn only(name: &str) -> &'static [Sample] {
    std::slice::from_ref(samples().find(|family| family.name == name).unwrap())
}

fn takes_all() -> bool {
    env::var_os("FERROGEMM_ALL_TILINGS").is_some_and(|flag| flag == "1")
}

/// The first card needs every fallback. The others add the instructions of FP8, and of Hopper.
fn models() -> &'static [&'static str] {
    if takes_all() { &["a100", "a10", "l4", "rtx5090", "h100", "b200", "b300"] } else { &["a100"] }
}

#[test]
fn every_family_passes_on_the_simulator() {
    let all = families();
    let runs = models().iter().map(|&model| (model, &all[..]));
    for (model, families) in runs.chain([("l4", only("grouped gemm, counts"))]) {
        let (text, error) = report(&simulator(model), families);
        assert!(error.is_none() && text.ends_with("checks passed.\n"), "{model}: {text}");
    }
}

/// The families take turns among four architectures. The suite compiles them all for Hopper.
fn assert_compiles_cleanly(model: &str, turn: usize) {
    let (device, all) = (DeviceSpec::named(model).unwrap(), families());
    let kernels_of = |first, step| {
        let recorder = Arc::<Recorder>::default();
        for family in all.iter().skip(first).step_by(step) {
            family.results(&recorder.stream(device.clone())).unwrap();
        }
        recorder.kernels()
    };
    let kernels = kernels_of(0, 1);
    assert!(kernels.len() > all.len());
    for kernel in if takes_all() { kernels } else { kernels_of(turn, 4) } {
        let artifact = compile(&kernel, device.capability, BuildOptions::default());
        let report = artifact.unwrap_or_else(|error| panic!("{error}")).report().unwrap();
        assert!(report.is_clean(), "{}: {report:?}", kernel.name());
    }
}

#[test]
fn every_family_compiles_cleanly_for_sm_80() {
    // Capability 8.6 has the same instructions, and less shared memory.
    let older = models().iter().filter(|model| model.starts_with("a10"));
    older.for_each(|model| assert_compiles_cleanly(model, 0));
}

#[test]
fn every_family_compiles_cleanly_for_sm_89() {
    assert_compiles_cleanly("l4", 1);
}

#[test]
fn every_family_compiles_cleanly_for_sm_100() {
    assert_compiles_cleanly("b200", 2);
}

#[test]
fn every_family_compiles_cleanly_for_sm_120() {
    assert_compiles_cleanly("rtx5090", 3);
}

#[test]
fn a_broken_kernel_fails_on_its_path_alone() {
    let simulator = simulator("h100");
    simulator.tamper_with_ptx(|ptx| {
        ptx.replace("m16n8k16.row.col.f32.f16.f16", "m16n8k16.row.col.f32.bf16.bf16")
    });
    let (text, error) = report(&simulator, only("gemm, FP16, transposed, with terms"));
    let (portable, hopper) = text.split_once("Hopper path").unwrap();
    assert!(portable.contains("FAIL") && portable.contains("values differ"), "{text}");
    assert!(hopper.ends_with("ok\n"), "{text}");
    assert_eq!(error.unwrap(), "1 of 2 checks failed");
}

#[test]
fn a_missing_wait_or_a_fault_fails() {
    for (old, new, words) in
        [("cp.async.wait_group", "// ", "NaN"), ("mma.sync", "trap; mma.sync", "driver error")]
    {
        let simulator = simulator("a100");
        simulator.tamper_with_ptx(move |ptx| ptx.replace(old, new));
        let (text, error) = report(&simulator, only("grouped gemm, counts"));
        assert!((text + &error.unwrap()).contains(words), "{old}");
    }
}
