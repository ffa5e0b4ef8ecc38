fn main() -> std::process::ExitCode {
    gracedelete::main()
}
