//! Compiles `proto/` with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.open_file("master.proto")?;
    let schema = std::path::Path::new(&std::env::var("OUT_DIR")?).join("schema.bin");
    std::fs::write(schema, compiler.encode_file_descriptor_set())?;
    // Graphs and tensors stay slices of the request.
    prost_build::Config::new()
        .bytes(["."])
        .enable_type_names()
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
