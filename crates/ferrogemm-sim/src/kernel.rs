//! A kernel decoded for execution, with the layout of its variables and its source lines.

use std::collections::HashMap;

use crate::fault::{Result, bail, ensure, fault};
use crate::isa::{self, Instruction, Symbols};
use crate::machine::grid::Dim3;
use crate::machine::registers::Slot;
use crate::machine::special::Preset;
use crate::memory::SHARED_START;
use crate::ptx::{self, Entry, Module, Statement};

pub struct Kernel {
    pub name: String,
    /// The architecture it was compiled for, such as `sm_90a`.
    target: String,
    pub instructions: Vec<Instruction>,
    pub register_rows: usize,
    pub presets: Vec<(Slot, Preset)>,
    pub parameter_bytes: usize,
    pub local_bytes: usize,
    pub dynamic_shared_start: usize,
    /// The initial bytes of the module's `.const` and `.global` variables.
    pub module_data: Vec<u8>,
    pub max_threads: usize,
    /// How many blocks must fit on an SM, which limits the registers of each.
    pub blocks_per_sm: usize,
    pub required_block: Option<Dim3>,
    pub required_cluster: Option<Dim3>,
    /// For each instruction, its source lines and its text.
    descriptions: Vec<String>,
}

impl Kernel {
    /// Decodes the whole kernel, so that unknown PTX fails even where it would not run.
    pub fn decode(text: &str, name: &str) -> Result<Self> {
        let module = &ptx::parse(text)?;
        let entry = module.entries.iter().find(|entry| entry.name == name);
        let entry =
            entry.ok_or_else(|| fault!(InvalidCall, "the module has no kernel `{name}`"))?;
        let lines: Vec<&str> = text.lines().collect();
        let describe = |statement| describe(module, entry, statement, &lines);
        let mut kernel = Self {
            name: entry.name.to_owned(),
            target: module.target.to_owned(),
            instructions: Vec::new(),
            register_rows: 0,
            presets: Vec::new(),
            parameter_bytes: 0,
            local_bytes: 0,
            dynamic_shared_start: SHARED_START,
            module_data: Vec::new(),
            max_threads: 1024,
            blocks_per_sm: 1,
            required_block: None,
            required_cluster: None,
            descriptions: entry.statements.iter().map(describe).collect(),
        };
        kernel.apply_attributes(entry)?;
        let mut symbols = Symbols::new(&entry.scopes, kernel.place_variables(module, entry));
        for (pc, statement) in entry.statements.iter().enumerate() {
            let instruction = isa::decode(statement, &mut symbols);
            kernel
                .instructions
                .push(instruction.map_err(|fault| fault.with_note(kernel.describe(pc)))?);
        }
        (kernel.register_rows, kernel.presets) = symbols.finish();
        Ok(kernel)
    }

    fn apply_attributes(&mut self, entry: &Entry) -> Result<()> {
        for (&name, numbers) in &entry.attributes {
            let sizes: Dim3 =
                std::array::from_fn(|axis| numbers.get(axis).map_or(1, |&n| n as u32));
            match name {
                ".maxntid" => self.max_threads = sizes.iter().product::<u32>() as usize,
                ".minnctapersm" => self.blocks_per_sm = sizes[0].max(1) as usize,
                ".reqntid" => self.required_block = Some(sizes),
                ".reqnctapercluster" => self.required_cluster = Some(sizes),
                // These guide only the assembler.
                ".maxnreg" | ".explicitcluster" => {}
                _ => bail!(Unsupported, "unknown kernel directive `{name}`"),
            }
        }
        Ok(())
    }

    /// Lays out each state space and returns the variables' addresses.
    fn place_variables<'a>(
        &mut self,
        module: &Module<'a>,
        entry: &Entry<'a>,
    ) -> HashMap<&'a str, Preset> {
        let mut variables: Vec<_> = module.variables.iter().chain(&entry.variables).collect();
        // Dynamic shared memory, which has no length, follows the static variables.
        variables.sort_by_key(|variable| variable.bytes.is_none());
        let mut addresses = HashMap::new();
        for variable in variables {
            let place = |end: &mut usize| {
                let start = end.next_multiple_of(variable.alignment);
                *end = start + variable.bytes.unwrap_or(0);
                start
            };
            let address = match variable.space {
                ".param" => Preset::Constant(place(&mut self.parameter_bytes) as u64),
                ".local" => Preset::Constant(place(&mut self.local_bytes) as u64),
                ".shared" => Preset::Shared(place(&mut self.dynamic_shared_start)),
                _ => {
                    let mut end = self.module_data.len();
                    let start = place(&mut end);
                    self.module_data.resize(start, 0);
                    self.module_data.extend(&variable.initial);
                    self.module_data.resize(end, 0);
                    Preset::ModuleData(start)
                }
            };
            addresses.insert(variable.name, address);
        }
        addresses
    }

    pub fn static_shared_bytes(&self) -> usize {
        self.dynamic_shared_start - SHARED_START
    }

    /// A target with a suffix runs only on its own architecture, and others on later ones too.
    pub fn check_target(&self, (major, minor): (u32, u32)) -> Result<()> {
        let (device, target) = (10 * major + minor, self.target.trim_start_matches("sm_"));
        let runs = match target.strip_suffix('a') {
            Some(exact) => exact.parse() == Ok(device),
            None => target.parse().is_ok_and(|oldest: u32| oldest <= device),
        };
        ensure!(runs, InvalidCall, "a kernel for {} on capability {major}.{minor}", self.target);
        Ok(())
    }

    pub fn describe(&self, pc: usize) -> &str {
        self.descriptions.get(pc).map_or("at the end of the kernel", String::as_str)
    }
}

fn describe(module: &Module, entry: &Entry, statement: &Statement, lines: &[&str]) -> String {
    let callers = std::iter::successors(statement.location, |&at| entry.locations[at].inlined_at);
    let mut places: Vec<String> = callers
        .map(|at| {
            let location = &entry.locations[at];
            let path = module.files.get(&location.file).unwrap_or(&"?");
            format!("{}:{}", path.rsplit('/').next().unwrap_or(path), location.line)
        })
        .collect();
    let words: Vec<&str> = lines[statement.line - 1].split_whitespace().take(8).collect();
    let ptx = format!("PTX line {}: {}", statement.line, words.join(" "));
    match places.last_mut() {
        Some(outermost) => *outermost += &format!(" ({ptx})"),
        None => places.push(ptx),
    }
    format!("at {}", places.join(", from "))
}
