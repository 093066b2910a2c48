from torch_noiseinj.experiment.cli import main

if __name__ == "__main__":
    main()
