from qmesh.cli import main

main(prog_name="qmesh")
