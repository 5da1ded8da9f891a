//! Holds our constants against the headers of the MPI whose compiler `MPICC` names.

// The constants are private to the crate, so they are compiled again here.
#[allow(dead_code)]
#[path = "../src/mpi/abi.rs"]
mod abi;

use std::io::Write;
use std::process::{Command, Stdio};

use abi::Constant;

#[test]
#[ignore = "needs an MPI: run scripts/checks/mpi"]
fn our_constants_are_the_headers() {
    let abi = match std::env::var("MPI_ABI").unwrap().as_str() {
        "mpich" => abi::MPICH,
        "openmpi" => abi::OPEN_MPI,
        "standard" => abi::STANDARD,
        other => panic!("MPI_ABI={other} is not mpich, openmpi or standard"),
    };
    let handles = [
        ("MPI_COMM_WORLD", abi.comm_world),
        ("MPI_COMM_SELF", abi.comm_self),
        ("MPI_INFO_NULL", abi.info_null),
        ("MPI_BYTE", abi.byte),
        ("MPI_ERRORS_ARE_FATAL", abi.errors_are_fatal),
        ("MPI_BAND", abi.bitwise_and),
    ];
    let mut facts = vec![
        "MPI_SUCCESS == 0 && sizeof(MPI_Aint) == 8".to_owned(),
        format!("MPI_WIN_CREATE_FLAVOR == {}", abi.flavor_keys[0]),
        format!("MPI_WIN_FLAVOR_ALLOCATE == {}", abi.flavor_allocate),
        format!("MPI_ERR_ARG == {}", abi.err_arg),
        format!("MPI_ERR_BASE == {}", abi.err_base),
        format!("MPI_ERR_INFO_VALUE == {}", abi.err_info_value),
        format!("MPI_ERR_NO_MEM == {}", abi.err_no_mem),
    ];
    for (name, constant) in handles {
        facts.push(format!("sizeof({name}) == {}", abi.handle_mask.count_ones() / 8));
        facts.push(match constant {
            Constant::Number(number) => format!("(uintptr_t){name} == {number}"),
            Constant::Address(symbol) => format!("(void *){name} == (void *)&{}", symbol.to_str().unwrap()),
        });
    }
    let asserts: String = facts.iter().map(|fact| format!("assert({fact});\n")).collect();
    let source = format!(
        "#include <assert.h>\n#include <stdint.h>\n#include <mpi.h>\nint main(void) {{\n{asserts}}}\n"
    );

    let program = concat!(env!("CARGO_TARGET_TMPDIR"), "/abi");
    let mut compiler = Command::new(std::env::var("MPICC").unwrap());
    let mut compiler = compiler.args(["-x", "c", "-", "-o", program]).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "{source}");
    assert!(Command::new(program).status().unwrap().success());
}
