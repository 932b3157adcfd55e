from vllm_watchdog.cli import main

main()
