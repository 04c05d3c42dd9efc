//! A kernel's CUDA source, and the cache of loaded modules.

use std::fmt::Write;

use cudarc::driver::sys;
use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorlane_base::{Result, bail};
use tensorlane_tensor::DType;
use tensorlane_tensor::rules::compute_dtype;

use crate::driver::{Handle, status};

/// Which of the files in `kernels/` a kernel is made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Template {
    Map,
    /// With the accumulator's initial value.
    Fold(&'static str),
    Combine,
    Strided,
}

/// The parameters that a kernel is generated from, and its key in the module cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    /// A C++ expression in the inputs `a`, `b` and `c` and the constant `k`.
    pub(crate) formula: &'static str,
    pub(crate) template: Template,
    pub(crate) inputs: SmallVec<[DType; 3]>,
    pub(crate) output: DType,
}

fn type_name(dtype: DType) -> Result<&'static str> {
    Ok(match dtype {
        DType::F16 => "Half",
        DType::BF16 => "BFloat16",
        DType::F32 => "float",
        DType::F64 => "double",
        DType::I8 => "signed char",
        DType::I16 => "short",
        DType::I32 => "int",
        DType::I64 => "long long",
        DType::U8 | DType::Bool => "unsigned char",
        DType::U16 => "unsigned short",
        DType::U32 => "unsigned",
        DType::U64 => "unsigned long long",
        _ => bail!(InvalidArgument, "a GPU does not compute with {dtype}"),
    })
}

impl Program {
    /// Its CUDA source. It computes in float64 if any of its tensors is float64.
    pub fn source(&self) -> Result<String> {
        let is_double = self.inputs.contains(&DType::F64);
        let work = if is_double { DType::F64 } else { compute_dtype(self.output) };
        let inputs = self.inputs.iter().cycle().copied();
        let mut source = String::from("struct Half;\nstruct BFloat16;\n");
        for (name, dtype) in
            ["A", "B", "C"].into_iter().zip(inputs).chain([("Out", self.output), ("Work", work)])
        {
            let _ = writeln!(source, "typedef {} {name};", type_name(dtype)?);
        }
        let _ = writeln!(source, "#define INPUTS {}", self.inputs.len());
        let _ = writeln!(source, "#define FORMULA {}", self.formula);
        let kernel = match self.template {
            Template::Map => include_str!("kernels/map.cu"),
            Template::Fold(start) => {
                let _ = writeln!(source, "#define START {start}");
                include_str!("kernels/fold.cu")
            }
            Template::Combine => include_str!("kernels/combine.cu"),
            Template::Strided => include_str!("kernels/strided.cu"),
        };
        Ok(source + include_str!("kernels/prelude.cu") + kernel)
    }
}

type Loaded = (Handle<sys::CUmod_st>, Handle<sys::CUfunc_st>);

/// The modules that a GPU has loaded. Formulas are string constants, which bounds the cache.
#[derive(Default)]
pub struct Programs(pub Mutex<HashMap<Program, Loaded>>);

impl Programs {
    /// # Safety
    ///
    /// Their context must be current, and none may be launched again.
    pub unsafe fn unload(&mut self) {
        // SAFETY: each module was loaded, and is unloaded once.
        self.0.get_mut().drain().for_each(|(_, it)| _ = unsafe { status!(cuModuleUnload(it.0.0)) });
    }
}
