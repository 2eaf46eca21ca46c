//! Streams that have only a share of a GPU, as in a green context. `tests/test_green_contexts.py`
//! has real ones.

use ferrogemm::DType::{BF16, E4M3};
use ferrogemm::internals::Planned;
use ferrogemm::{DeviceSpec, Error, Stream};
use ferrogemm_sim::Simulator;
use ferrogemm_suite::{Case, Kind, Target, Test, tests};

use crate::mixed;

pub fn tests() -> Vec<Test> {
    tests![&[Kind::Sim] => clusters_fit_the_partition, plans_count_only_its_multiprocessors]
}

/// Little output and a long K, so that the whole GPU would split K.
const DEEP: [usize; 3] = [7, 56, 4096];

fn partitioned(model: &str, sms: u32, largest_cluster: u32) -> Target {
    let simulator = Simulator::new(DeviceSpec::named(model).unwrap(), 0);
    simulator.partition(sms, largest_cluster);
    Target::with_gpu(Kind::Sim, Some(simulator.gpu()))
}

fn clusters_fit_the_partition(target: &Target) {
    target.each([("h100", 2), ("h100", 1), ("b200", 1)], |_, &(model, largest)| {
        let case = Case::new(E4M3, DEEP);
        let placed = case.generate().place(&Stream::cpu());
        let mut device = DeviceSpec::named(model).unwrap();
        device.sm_count = 16;
        let out = placed.new_output();
        let usual = placed.gemm().plan(&device, placed.stream.settings(), &out.tensor()).unwrap();
        assert!(usual.tiled().unwrap().tiling.cluster.size() > largest);

        let target = partitioned(model, 16, largest);
        Case::check(&target, &case);
        mixed::check_deep_product(&target, DEEP);

        let mut settings = target.stream.settings();
        settings.force(Some(usual.name()));
        let placed = case.generate().place(&target.stream.clone().with_settings(settings));
        let forced = placed.gemm().run(&placed.stream, placed.new_output().tensor_mut());
        assert!(matches!(forced, Err(Error::InvalidArgument { .. })), "{forced:?}");
    });
}

fn plans_count_only_its_multiprocessors(_: &Target) {
    let (target, case) = (partitioned("h100", 2, 8), Case::new(BF16, DEEP));
    Case::check(&target, &case);
    // It took the plan of a GPU of that size, whose kernel is therefore loaded.
    let gpu = target.gpu.as_ref().unwrap();
    let loaded = gpu.loaded_kernels();
    let placed = case.generate().place(&target.stream);
    let mut small = gpu.spec().clone();
    small.sm_count = 2;
    let out = placed.new_output();
    let plan =
        |device| placed.gemm().plan(device, placed.stream.settings(), &out.tensor()).unwrap();
    gpu.function(&plan(&small).kernel()).unwrap();
    assert_eq!(gpu.loaded_kernels(), loaded);
    assert_ne!(plan(&small).kernel(), plan(gpu.spec()).kernel());
}
