colld_test(diagnosis SOURCES test_diagnosis.c LIBRARIES colld_cli_ctl_doctor LABEL unit)
