//! Runs a few lines of PTX on a buffer of words.

use ferrogemm::internals::{Artifact, Launch, RawStream, Swizzle, TensorMapSpec};
use ferrogemm::{DType, DeviceSpec};
use ferrogemm_sim::{Fault, FaultKind, Simulator};

pub const POISON: u32 = u32::MAX;
pub const SHARED_BYTES: u32 = 32 << 10;
pub const SEEDS: u64 = 12;

/// What a test's PTX finds in place: `data`, the buffer; `mine`, the address of word `tid` in it;
/// `map`, a tensor map; `sm`, aligned shared memory; and `bar`, room for mbarriers.
const PROLOGUE: &str = r#"
.version 8.8
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry test(.param .align 128 .b8 parameters[136]) {
    .reg .pred p<4>, first;
    .reg .b16 h<4>;
    .reg .b32 r<16>, tid, rank, sm, bar;
    .reg .b64 d<4>, data, mine, map;
    .shared .align 8 .b8 barriers[32];
    mov.u32 tid, %tid.x;
    mov.u32 rank, %cluster_ctarank;
    mov.u32 sm, dynamic;
    mov.u32 bar, barriers;
    setp.eq.u32 first, tid, 0;
    mov.u64 map, parameters;
    cvta.param.u64 map, map;
    ld.param.u64 data, [parameters+128];
    mad.wide.u32 mine, tid, 4, data;
"#;

pub fn simulator(seed: u64) -> Simulator {
    simulator_with((9, 0), seed)
}

fn simulator_with(capability: (u32, u32), seed: u64) -> Simulator {
    let mut spec = DeviceSpec::named("h100").unwrap();
    (spec.capability, spec.sm_count) = (capability, 4);
    Simulator::new(spec, seed)
}

/// A map of rows of `columns` words, packed, with its address still to be added.
pub fn word_map(columns: u64, rows: u64, box_sizes: [u32; 2], swizzle: Swizzle) -> TensorMapSpec {
    TensorMapSpec {
        address: 0,
        dtype: DType::F32,
        rank: 2,
        sizes: [columns, rows, 0, 0, 0],
        strides: [4 * columns, 0, 0, 0],
        box_sizes: [box_sizes[0], box_sizes[1], 0, 0, 0],
        swizzle,
        l2_fill_bytes: 0,
    }
}

#[derive(Clone)]
pub struct Case {
    pub artifact: Artifact,
    pub launch: Launch,
    pub data: Vec<u32>,
    /// Its address is an offset into the buffer.
    pub map: TensorMapSpec,
}

/// One warp that runs `body` on 32 words of poison.
pub fn ptx(body: &str) -> Case {
    let ptx = format!("{PROLOGUE}{body}\nret;\n}}\n");
    Case {
        artifact: Artifact { name: "test".into(), ptx, ..Artifact::default() },
        launch: Launch {
            grid: [1; 3],
            threads: 32,
            cluster: 1,
            shared_bytes: SHARED_BYTES,
            dependent: false,
        },
        data: vec![POISON; 32],
        map: word_map(4, 1, [4, 1], Swizzle::None),
    }
}

impl Case {
    pub fn threads(mut self, threads: u32) -> Self {
        self.launch.threads = threads;
        self
    }

    pub fn blocks(mut self, blocks: u32) -> Self {
        self.launch.grid[0] = blocks;
        self
    }

    pub fn cluster(mut self, blocks: u32) -> Self {
        self.launch.cluster = blocks;
        self.blocks(blocks)
    }

    pub fn data(self, data: impl IntoIterator<Item = u32>) -> Self {
        Self { data: data.into_iter().collect(), ..self }
    }

    pub fn map(self, map: TensorMapSpec) -> Self {
        Self { map, ..self }
    }

    /// The same case with `old` replaced in its PTX.
    pub fn replacing(&self, old: &str, new: &str) -> Self {
        assert!(self.artifact.ptx.contains(old), "the PTX has no `{old}`");
        let mut case = self.clone();
        case.artifact.ptx = case.artifact.ptx.replace(old, new);
        case
    }

    pub fn run(&self, seed: u64) -> Result<Vec<u32>, Fault> {
        let is_blackwell = self.artifact.ptx.contains(".target sm_100a");
        let simulator = simulator_with(if is_blackwell { (10, 0) } else { (9, 0) }, seed);
        self.run_on(&simulator).map_err(|_| simulator.last_fault().unwrap())
    }

    fn run_on(&self, simulator: &Simulator) -> ferrogemm::Result<Vec<u32>> {
        let (gpu, stream) = (simulator.gpu(), RawStream::default());
        let driver = gpu.driver();
        let mut bytes: Vec<u8> = self.data.iter().flat_map(|word| word.to_le_bytes()).collect();
        let address = driver.allocate(bytes.len())?;
        let map = driver.encode_tensor_map(&TensorMapSpec {
            address: address + self.map.address,
            ..self.map
        })?;
        let function = driver.load(&self.artifact, SHARED_BYTES)?;
        // SAFETY: the simulator checks every access.
        unsafe {
            driver.copy_to_device(address, &bytes, stream)?;
            driver.launch(
                function,
                &self.launch,
                stream,
                &[&map.0[..], &address.to_le_bytes()].concat(),
            )?;
            driver.copy_to_host(&mut bytes, address, stream)?;
        }
        Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }

    /// The buffer afterwards, which must not depend on the seed.
    #[track_caller]
    pub fn result(&self) -> Vec<u32> {
        let run = |seed| self.run(seed).unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
        let first = run(0);
        (1..SEEDS).for_each(|seed| assert_eq!(run(seed), first, "seed {seed} differs"));
        first
    }

    /// Every seed must end in this fault, with a message that holds `words`.
    #[track_caller]
    pub fn assert_fault(&self, kind: FaultKind, words: &str) {
        for seed in 0..SEEDS {
            let fault = self.run(seed).expect_err("the case ran without a fault");
            assert!(
                fault.kind() == kind && fault.to_string().contains(words),
                "seed {seed}: {fault}"
            );
        }
    }

    /// With `old` replaced, at least a quarter of the seeds must fault or give another result.
    #[track_caller]
    pub fn assert_breaks_with(&self, old: &str, new: &str) {
        let (right, broken) = (self.result(), self.replacing(old, new));
        let is_caught = |&seed: &u64| match broken.run(seed) {
            Ok(result) => result != right,
            Err(fault) => fault.kind() != FaultKind::Unsupported,
        };
        let caught = (0..SEEDS).filter(is_caught).count() as u64;
        assert!(4 * caught >= SEEDS, "only {caught} of {SEEDS} seeds show the loss of `{old}`");
    }
}

/// Waits for a phase of the mbarrier at `address`.
pub fn wait(address: &str, parity: u32) -> String {
    format!(
        "{{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [{address}], {parity}; @!p bra W; }}"
    )
}
