from vllm_watchdog.supervisor.supervise import main

main()
